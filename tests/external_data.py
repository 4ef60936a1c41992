"""Models whose functions keep a constant in a file of its own."""

import numpy as np
import onnx
from onnx import helper

VALUES = np.arange(4, dtype=np.float32) + 0.5


def external_tensor(location):
    tensor = onnx.TensorProto(name="kept", data_type=onnx.TensorProto.FLOAT, dims=VALUES.shape)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=str(location))
    return tensor


def adding_model(path, location, place="default"):
    """y = x + the floats at `location`, named in a function's default attribute or in its body."""
    constant, defaults = helper.make_node("Constant", [], ["c"]), []
    if place == "default":
        constant.attribute.add(name="value", ref_attr_name="shift", type=onnx.AttributeProto.TENSOR)
        defaults.append(helper.make_attribute("shift", external_tensor(location)))
    else:
        constant.attribute.append(helper.make_attribute("value", external_tensor(location)))
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("own", 1)]
    body = [constant, helper.make_node("Add", ["a", "c"], ["b"])]
    function = helper.make_function("own", "Shift", ["a"], ["b"], body, opsets[:1], [], defaults)
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, VALUES.shape) for n in "xy")
    graph = helper.make_graph(
        [helper.make_node("Shift", ["x"], ["y"], domain="own")], "g", [x], [y]
    )
    model = helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=10)
    path.write_bytes(model.SerializeToString())
    return path
