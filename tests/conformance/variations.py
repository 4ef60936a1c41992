"""Node tests in the other forms that real models have, with the same results."""

from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper


def with_constants(test, kept=1):
    """Its later inputs become initialisers, as weights and settings are. That brings in passes."""
    model, names = onnx.ModelProto.FromString(test.model), list(test.inputs)
    graph = model.graph
    graph.initializer.extend(numpy_helper.from_array(test.inputs[n], n) for n in names[kept:])
    del graph.input[kept:]
    model.ir_version = max(model.ir_version, 4)
    inputs = {name: test.inputs[name] for name in names[:kept]}
    return replace(test, model=model.SerializeToString(), inputs=inputs)


def folded(test):
    return with_constants(test, kept=0)


def with_open_sizes(test):
    """Its tensors pass through a Reshape that hides their sizes until the model runs."""
    model, inputs = onnx.ModelProto.FromString(test.model), dict(test.inputs)
    if model.opset_import[0].domain:  # It has only operators of ai.onnx.ml.
        model.opset_import.insert(0, helper.make_opsetid("", 11))
    if model.opset_import[0].version < 5:
        return test
    graph = model.graph
    for position, value in enumerate(list(graph.input)):
        name, array = value.name, test.inputs[value.name]
        if array.size and array.ndim > (position > 0):
            value.name, sizes = f"{name}/flat", f"{name}/sizes"
            graph.input.append(
                helper.make_tensor_value_info(sizes, onnx.TensorProto.INT64, [array.ndim])
            )
            graph.node.insert(0, helper.make_node("Reshape", [value.name, sizes], [name]))
            inputs = {value.name if key == name else key: each for key, each in inputs.items()}
            inputs[sizes] = np.array(array.shape)
    return replace(test, model=model.SerializeToString(), inputs=inputs)


def hostile(test, random):
    """Some elements of each input become values that a careless kernel would trip over."""
    inputs = {}
    for name, array in test.inputs.items():
        if array.dtype.kind == "f":
            choices = np.array([0, -1, 0.5, 3, 6e4, -6e4, np.inf, -np.inf, np.nan], array.dtype)
        elif array.dtype.kind == "b":
            choices = np.array([False, True])
        else:
            low, high = np.iinfo(array.dtype).min, np.iinfo(array.dtype).max
            near = [-7, -2, -1, 0, 1, 2, 5, 40, 2**32, -(2**32), low, high]
            choices = np.array([n for n in near if low <= n <= high], array.dtype)
        is_changed = random.random(array.shape) < random.choice([0, 0.3, 0.8])
        inputs[name] = np.where(is_changed, random.choice(choices, array.shape), array)
    return inputs
