"""Graphs with ONNX Runtime's own operators."""

import numpy as np
import onnx
import onnxruntime

import tunery
from tests.compiling import calls_of, open_source, operators, unverified_source
from tunery_compiler.verification.reference import run_model

MICROSOFT = {"domain": "com.microsoft"}


def saved(graph, outputs, folder, **types):
    """ONNX cannot infer the types of these outputs. `types` lists those that are not float32."""
    model = graph.model(*outputs)
    for output in model.graph.output:
        for dtype in (dtype for dtype, names in types.items() if output.name in names):
            kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            output.type.tensor_type.elem_type = kind
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def optimised(path, level):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    options.optimized_model_filepath, options.log_severity_level = str(path.with_stem(level)), 3
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(path, options)
    return path.with_stem(level)


def check(path, *feeds, reference=None, tolerance=1e-4):
    """The first of `feeds` has the typical sizes. Returns the operator of each kernel call."""
    artifact = unverified_source(open_source(path, feeds[0]), path.with_suffix(""))
    model = tunery.load(artifact)
    for inputs in feeds:
        outputs, (expected,) = model.run(inputs), run_model(reference or path, inputs)
        assert list(outputs) == list(expected)
        for name, array in expected.items():
            bound = tolerance * np.abs(array, dtype=float).max(initial=0)
            np.testing.assert_allclose(outputs[name], array, 0, bound, err_msg=name, strict=True)
    return operators(calls_of(artifact))
