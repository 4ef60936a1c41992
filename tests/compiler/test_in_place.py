"""A product's output overwrites its residual only where nothing needs that any more."""

import numpy as np
import pytest

import tunery
from tests.compiling import HOST, check_graph, source_of
from tests.graphs import Graph, assert_matches_onnxruntime
from tunery_compiler.building.artifact import write_artifact
from tunery_compiler.importing import import_source
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.target import Target
from tunery_compiler.tensors.instructions import Call, Memory, VmRegister
from tunery_compiler.tensors.memory_plan import with_memory_plan


def layer(g, x, width=768):
    return g.MatMul(x, g.weights(width, width))


def test_the_last_use_of_a_residual_shares_its_storage():
    residual, result = VmRegister(Memory(8, 4)), VmRegister(Memory(8, 4))
    code = [Call("vm.builtin.alloc_tensor", [None], each) for each in (residual, result)]
    code.append(Call("kernel", [residual, result], in_place=(residual, result)))

    def storages(*later):
        planned = with_memory_plan([*code, *later], static=True)
        return sum(call.function.endswith("alloc_storage") for call in planned)

    assert (storages(), storages(Call("reader", [residual]))) == (1, 2)


@pytest.mark.parametrize("form", ["last use", "also its input", "read later", "in every round"])
def test_results_stay_right(tmp_path, form):
    g = Graph()
    x = g.input("x", [20, 64])
    skip, other = layer(g, x, 64), layer(g, x, 64)
    if form == "in every round":
        body = g.loop_body(
            lambda _, more, y: [more, g.Tanh(layer(g, g.Add(layer(g, y, 64), skip), 64))], "float32"
        )
        body.input[2].type.CopyFrom(g.inputs[0].type)
        total = g.Loop(np.int64(3), np.bool_(True), other, body=body)
    else:
        total = g.Add(layer(g, skip if form == "also its input" else other, 64), skip)
    result = layer(g, total, 64)

    check_graph(g, [g.Mul(result, skip) if form == "read later" else result], tmp_path)


def test_a_kernel_that_keeps_partial_sums_in_its_output_gets_memory_of_its_own(tmp_path):
    g = Graph()
    x = g.input("x", [20, 768])
    path = g.save(tmp_path / "model.onnx", layer(g, g.Add(layer(g, layer(g, x)), layer(g, x))))
    target = Target(HOST.hardware.model_copy(update={"l2_bytes": 2**10}), threads=1)
    model = import_source(source_of(path, g.values), target)
    sliced = {
        work: Candidate(each.template, each.template.settings.nearest(each.knobs | {"slices": 2}))
        for work, each in model.defaults.items()
    }
    assert [each.knobs["slices"] for each in sliced.values()] == [2, 2]

    loaded = tunery.load(write_artifact(model.program, sliced, tmp_path / "out").folder)

    assert_matches_onnxruntime(loaded.run(g.values), path, g.values)
