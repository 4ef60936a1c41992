import json

import numpy as np
import pytest

import tunery
from tests.compiling import build
from tests.mxnet_models.cases import CASES, COMPARED, run_conversion
from tunery_compiler.verification.comparison import compare
from tunery_formats.mxnet.operators import OPERATORS

MODELS = [name for name in COMPARED if not name.startswith("operators_")]


@pytest.mark.parametrize("name", COMPARED)
def test_the_conversion_gives_mxnets_outputs(name):
    case = COMPARED[name]
    outputs = run_conversion(case.symbol, case.params, case.inputs)
    assert list(outputs) == list(case.expected)
    assert compare(outputs, case.expected).mismatch is None


@pytest.mark.parametrize("name", COMPARED)
def test_the_artifact_gives_mxnets_outputs(name, tmp_path):
    case = COMPARED[name]
    artifact = build(case.symbol, case.inputs, tmp_path, params=case.params, **case.samples)
    assert compare(tunery.load(artifact).run(case.inputs), case.expected).mismatch is None


@pytest.mark.parametrize("name", MODELS)
def test_a_models_outputs_depend_on_its_input_far_beyond_the_tolerance(name):
    """Else the comparisons would check only its last layers."""
    case, inputs = COMPARED[name], COMPARED[name].inputs
    first = next(iter(inputs))
    outputs = run_conversion(case.symbol, case.params, inputs | {first: inputs[first] * 0})
    assert compare(outputs, case.expected).max_error > 0.05
    assert all(np.abs(array).max() > 0.05 for array in case.expected.values())


def test_mxnet_has_run_every_converter():
    graphs = (json.loads(case.symbol.read_text()) for case in CASES.values())
    run = {OPERATORS[n["op"]].convert for g in graphs for n in g["nodes"] if n["op"] != "null"}
    assert [name for name, operator in OPERATORS.items() if operator.convert not in run] == []
