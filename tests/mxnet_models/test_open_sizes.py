"""A conversion for open sizes against those for fixed ones, which MXNet has checked."""

import json
import re

import numpy as np
import pytest

import tunery
from tests.compiling import unverified_source
from tests.graphs import run_onnxruntime
from tests.mxnet_models.cases import CASES, run_conversion
from tunery.documents import InputTensor, OpenSize
from tunery_compiler.frontend.source import Source, as_onnx
from tunery_compiler.verification.comparison import compare

# The others repeat these, or never look at a size.
_CHOSEN = [
    *("bert_gluonnlp_0_9", "bert_gluonnlp_0_10", "gluon_recurrent", "module", "projected_lstm"),
    *("ssd_gluoncv", "ssd_multi_box", "unrolled_cells", "zoo_resnet18_v1", "zoo_squeezenet1.1"),
    *(f"operators_{kind}" for kind in ("creation", "detection", "images", "indexing", "layers")),
    *(f"operators_{kind}" for kind in ("activations", "pooling", "products", "shapes")),
]
_REFUSED = {
    "operators_detection": {"_contrib_box_nms with an open number of columns"},
    "operators_images": {"_contrib_BilinearResize2D with a scale of 1.7 for an open size"},
    "operators_indexing": {"gather_nd with an open number of indexed axes"},
    "operators_layers": {"Deconvolution with an open size beside its target_shape"},
    "operators_shapes": {"squeeze with an open size and no axis"},
}


def opened(symbol, params, inputs, sizes):
    """Each axis that has one of `sizes` is open, and has a name of its own."""

    def spec(name, array):
        shape = [
            OpenSize(name=f"{name}_{axis}", typical=size) if size in sizes else size
            for axis, size in enumerate(array.shape)
        ]
        return InputTensor(name=name, dtype=array.dtype.name, shape=shape)

    return Source(symbol, [[spec(*each) for each in inputs.items()]], params=params)


def resized(inputs, changes):
    return {
        name: np.resize(array, [changes.get(size, size) for size in array.shape])
        for name, array in inputs.items()
    }


def parts_of(name, folder):
    """Symbols with their inputs. A case of operators has one for each output."""
    case = CASES[name]
    symbol, inputs = json.loads(case.symbol.read_text()), case.inputs
    if not name.startswith("operators_"):
        yield case.symbol, inputs
        return

    def variables(index):
        node = symbol["nodes"][index]
        return {node["name"]}.union(*(variables(source[0]) for source in node["inputs"]))

    for head in symbol["heads"]:
        (path := folder / "part-symbol.json").write_text(json.dumps(symbol | {"heads": [head]}))
        yield path, {name: inputs[name] for name in variables(head[0]) & inputs.keys()}


def other_sizes(symbol, params, inputs):
    """For each size that the model can take otherwise: such inputs, and their outputs."""
    for size in {size for array in inputs.values() for size in array.shape}:
        for other in (size + 1, 2 * size):
            changed = resized(inputs, {size: other})
            try:
                yield size, changed, run_conversion(symbol, params, changed)
                break
            except tunery.InputError:
                continue


@pytest.mark.parametrize("name", _CHOSEN)
def test_a_conversion_is_right_at_another_size_or_refuses(name, tmp_path):
    params, compared, refused = CASES[name].params, 0, set()
    for symbol, inputs in parts_of(name, tmp_path):
        for size, changed, expected in other_sizes(symbol, params, inputs):
            try:
                with as_onnx(opened(symbol, params, inputs, {size})) as source:
                    outputs = run_onnxruntime(source.model, changed)
            except tunery.InputError as error:
                refused.add(
                    re.fullmatch(r"Tunery cannot compile (.+) \('\w+'\).+", error.message)[1]
                )
            else:
                assert compare(outputs, expected).mismatch is None
                compared += 1
    assert compared and refused == _REFUSED.get(name, set())


def test_a_first_state_follows_the_batch_though_the_length_is_typically_the_same(tmp_path):
    """The length comes first here, so it is the first guess at the state's unknown size."""
    zeros = {"op": "_zeros", "name": "state", "attrs": {"shape": "(0, 4)"}, "inputs": []}
    last = {"op": "SequenceLast", "name": "last", "inputs": [[0, 0, 0]]}
    add = {"op": "elemwise_add", "name": "add", "inputs": [[1, 0, 0], [2, 0, 0]]}
    nodes = [{"op": "null", "name": "x", "inputs": []}, zeros, last, add]
    symbol = tmp_path / "model-symbol.json"
    symbol.write_text(json.dumps({"nodes": nodes, "arg_nodes": [0], "heads": [[3, 0, 0]]}))
    typical, x = np.ones((2, 2, 4), np.float32), np.arange(60, dtype=np.float32).reshape(5, 3, 4)

    with as_onnx(opened(symbol, CASES["module"].params, {"x": typical}, {2})) as source:
        np.testing.assert_array_equal(run_onnxruntime(source.model, {"x": x})["add_output"], x[-1])


def test_an_open_size_that_the_weights_fix_is_refused_at_its_node():
    case = CASES["zoo_alexnet"]
    source = opened(case.symbol, case.params, resized(case.inputs, {67: 224}), {224})
    refusal = "FullyConnected node .* typically .* Give a number or a range"
    with pytest.raises(tunery.InputError, match=refusal), as_onnx(source):
        pass


def test_one_artifact_of_a_detector_takes_other_images(tmp_path):
    case, changes = CASES["ssd_multi_box"], {2: 1, 23: 30}
    with as_onnx(opened(case.symbol, case.params, case.inputs, changes)) as source:
        model = tunery.load(unverified_source(source, tmp_path))

    assert compare(model.run(case.inputs), case.expected).mismatch is None
    inputs = resized(case.inputs, changes)
    expected = run_conversion(case.symbol, case.params, inputs)
    assert compare(model.run(inputs), expected).mismatch is None
