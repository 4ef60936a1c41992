"""The records page names each kind of workload as a layer."""

import json
from importlib.resources import files
from typing import get_args

import pytest

from tests.pages.reading import text_of
from tests.pages.test_forms import signed_in
from tests.records import plan, record, subject
from tunery.documents.tuning import Operator
from tunery_api.pages.layer_words import OPERATORS, describe_layer
from tunery_compiler import workloads as w
from tunery_compiler.workloads.dims import Symbol, named
from tunery_compiler.workloads.dtypes import DTypes
from tunery_compiler.workloads.epilogue import Epilogue, Step

LENGTH = named(Symbol("size0", 128))
VIEW = w.View(size=1, offset=0, strides=(1,))


def axis(size, kernel=3, stride=1, **fields):
    return w.Axis(size=size, kernel=kernel, stride=stride, outputs=size // stride, **fields)


def conv(y=None, x=None, **fields):
    sizes = {"batch": 1, "channels": 64, "filters": 128} | fields
    return w.Conv(y=y or axis(56), x=x or y or axis(56), **sizes)


def then(operands, *steps):
    made = [Step(operation=operation, arguments=arguments) for operation, *arguments in steps]
    return Epilogue(operands=operands, steps=made)


BIAS = ("add", "result", "operand0")
WHOLE = w.Axis(size=7, kernel=7, outputs=1)
LAYERS = {
    "3x3 convolution, 64 to 128 channels | On 1 image of 56x56, stride 2, with bias and ReLU": conv(
        axis(56, stride=2), epilogue=then(["channel"], BIAS, ("at_least", "step0", 0.0))
    ),
    "3x3 depthwise convolution, 64 channels | On 1 image of 56x56, quantised to int8": conv(
        filters=64, groups=64, dtypes=DTypes(inputs="uint8", constants="int8")
    ),
    "5-tap 1D convolution in 4 groups, 64 to 128 channels | On 2 signals of length 64, dilation 2 "
    "| Open sizes, at typical values": conv(
        axis(1, 1), axis((LENGTH + 1) // 2, 5, dilation=2), groups=4, batch=2
    ),
    "Fully connected layer or 1x1 convolution, 16 to 8 channels | On 4 vectors, with bias, SiLU "
    "and a residual, int8 weights, inputs quantised row by row": w.Dense(
        rows=4,
        depth=16,
        columns=8,
        dtypes=DTypes(constants="int8"),
        rounds="rows",
        epilogue=then(
            ["channel", "element"],
            BIAS,
            ("sigmoid", "step0"),
            ("multiply", "step0", "step1"),
            ("add", "step2", "operand1"),
        ),
    ),
    "Fully connected layer, 64 to 8 channels | On 1 vector, 4-bit weights in blocks of 32": (
        w.BlockDense(rows=1, depth=64, columns=8, bits=4, block=32, scales="float32", zeros=None)
    ),
    "Matrix product, 2x3 by 3x4 | A batch of 5, in float16": w.MatMul(
        batch=5, rows=2, depth=3, columns=4, dtypes=DTypes.all("float16")
    ),
    "Attention, 12 heads of size 64 | 1 query on 129 keys, masked "
    "| Open sizes, at typical values": (
        w.Attention(
            **{"batch": (1, 4, 3), "queries": 1, "keys": LENGTH + 1, "depth": 64, "columns": 64},
            **{"scale": 1, "inputs": (VIEW,) * 4, "output": VIEW},
        )
    ),
    "Rotary position embedding, heads of size 64 | On 24 vectors": w.Rotary(
        batch=(2, 12), depth=64, inputs=(VIEW,) * 3
    ),
    "Softmax over 10 values | On 1 vector": w.Softmax(rows=1, channels=10),
    "RMS normalisation over 8 channels | On 2 vectors": w.Normalise(
        rows=2, channels=8, centres=False, epsilon=0
    ),
    "2x2 max pooling, 8 channels | On 1 image of 8x8, stride 2": w.Pool(
        operator="max_pool", batch=1, y=axis(8, 2, 2), x=axis(8, 2, 2), channels=8
    ),
    "Global average pooling, 8 channels | On 1 image of 7x7": w.Pool(
        operator="average_pool", batch=1, y=WHOLE, x=WHOLE, channels=8
    ),
    "Concatenation of 2 tensors, to 12 channels | On 3 vectors": w.Concatenate(
        rows=3, widths=(4, 8)
    ),
    "Transpose, 3x2 to 2x3": w.Transpose(batch=1, rows=2, columns=3),
    "2 fused layers on 1 image of 56x56 | 3x3 convolution, 64 to 128 channels "
    "| 1x1 convolution, 128 to 16 channels": w.Chain(
        layers=(conv(), w.Dense(rows=56 * 56, depth=128, columns=16))
    ),
}


@pytest.mark.parametrize(("words", "workload"), LAYERS.items(), ids=range(len(LAYERS)))
def test_a_workload_is_described_as_a_layer(words, workload):
    title, details = describe_layer(workload.operator, workload.model_dump(mode="json"))
    assert " | ".join([title, *details]) == words


def test_no_kind_of_workload_is_left_out():
    kinds = set(get_args(Operator))
    assert {each.operator for each in LAYERS.values()} == kinds == OPERATORS.keys() - {"plan"}
    shipped = files("tunery_compiler.tuning.records").joinpath("shipped.jsonl").read_text()
    for workload in (json.loads(line)["workload"] for line in shipped.splitlines()):
        assert describe_layer(workload["operator"], workload).title not in OPERATORS.values()


def test_the_page_also_takes_plans_and_records_that_hold_anything(store):
    odd = [subject("conv", y="<b>"), subject("new_kind"), subject("dense", rows={"typical": 1})]
    fields = conv().model_dump(mode="json")
    entries = [record(1, 1.0, about=about) for about in (*odd, subject(**fields))]
    store.record_admin.merge("p", [*entries, plan([])])
    text = text_of(signed_in(store).get("/records"))
    assert all(words in text for words in ("3x3 convolution, 64 to 128", "New kind", "whole model"))
