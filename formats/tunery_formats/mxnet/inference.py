"""The types and shapes of a node's results, by ONNX's own rules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

from tunery.errors import last_line
from tunery_formats.mxnet.sizes import Axis, Open, Shape, Size, check_size, typical_shape

OPSET = 17

Kind = tuple[Shape, np.dtype[Any]]


def onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def infer(
    node: onnx.NodeProto,
    inputs: Mapping[str, Kind],
    constants: Mapping[str, onnx.TensorProto],
    computed: Mapping[str, onnx.TensorProto],
) -> list[Kind]:
    """`computed` has the typical values of the tensors that hold open sizes."""
    data = {name: constants[name] for name in inputs if name in constants}
    samples = {name: computed[name] for name in inputs if name in computed}
    typical = {name: (typical_shape(shape), dtype) for name, (shape, dtype) in inputs.items()}
    examples = _result_types(node, typical, data | samples)
    names = {size: f"size{n}" for n, size in enumerate(_open_sizes(inputs))}
    general = examples
    if names or samples:
        named = {
            name: ([names.get(size, size) for size in shape], dtype)
            for name, (shape, dtype) in inputs.items()
        }
        general = _result_types(node, named, data)
    known = {name: size for size, name in names.items()}
    return [_kind(*each, known) for each in zip(node.output, examples, general, strict=True)]


def _open_sizes(inputs: Mapping[str, Kind]) -> set[Size]:
    return {size for shape, _ in inputs.values() for size in shape if isinstance(size, Open)}


def _result_types(
    node: onnx.NodeProto,
    inputs: Mapping[str, tuple[Sequence[Any], np.dtype[Any]]],
    data: dict[str, onnx.TensorProto],
) -> list[onnx.TypeProto.Tensor]:
    types = {
        name: helper.make_tensor_type_proto(onnx_type(dtype), shape)
        for name, (shape, dtype) in inputs.items()
    }
    schema = onnx.defs.get_schema(node.op_type, OPSET)
    try:
        inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise ValueError(last_line(error)) from error
    return [inferred[name].tensor_type for name in node.output]


def _kind(
    name: str,
    example: onnx.TypeProto.Tensor,
    general: onnx.TypeProto.Tensor,
    known: Mapping[str, Size],
) -> Kind:
    """A size that is neither a number nor one of the inputs' is read from the result."""
    shape: list[Size] = [
        Open((Axis(name, index, dim.dim_value),)) for index, dim in enumerate(example.shape.dim)
    ]
    for index, dim in enumerate(general.shape.dim):
        is_number = dim.HasField("dim_value")
        shape[index] = dim.dim_value if is_number else known.get(dim.dim_param, shape[index])
    has_shape = example.HasField("shape") and all(
        d.HasField("dim_value") for d in example.shape.dim
    )
    check_size(shape if has_shape else [0])
    return tuple(shape), helper.tensor_dtype_to_np_dtype(example.elem_type)
