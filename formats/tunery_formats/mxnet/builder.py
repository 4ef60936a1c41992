"""Builds an ONNX graph in which every tensor's shape and type is known."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from tunery.arrays import Array
from tunery.errors import last_line

OPSET = 17

_IR_VERSION = 8
_LARGEST_INLINE = 1024  # In bytes. Bigger constants are weights, which decide no shape.
_ALIGNMENT = 64
_MOST_ELEMENTS = 2**31 - 1  # As in MXNet's standard builds.
_MOST_COMPUTED = 2**23
_MOST_NODES = 200_000

Shape = tuple[int, ...]
Operand: TypeAlias = "Tensor | Array | float"  # A number takes the type of the tensor beside it.


def check_size(shape: Sequence[int], most: int = _MOST_ELEMENTS) -> None:
    if min(shape, default=1) < 1 or math.prod(shape) > most:
        raise ValueError(f"it would need a tensor of shape {list(shape)}")


def check_table_size(shape: Sequence[int]) -> None:
    """For what is computed while converting, where a few bytes of text must not fill the memory."""
    check_size(shape, _MOST_COMPUTED)


def integers(values: Iterable[int]) -> Array:
    return np.array(list(values), np.int64)


@dataclass(frozen=True)
class Tensor:
    graph: "Builder"
    name: str
    shape: Shape
    dtype: np.dtype[Any]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def axis(self, axis: int, added: int = 0) -> int:
        """Counted from the first, among its own axes and `added` new ones."""
        rank = self.rank + added
        if not -rank <= axis < rank:
            raise ValueError(f"there is no axis {axis}")
        return axis % rank

    def apply(self, op_type: str, *others: "Operand | None", **attributes: Any) -> "Tensor":
        return self.apply_all(op_type, 1, *others, **attributes)[0]

    def apply_all(
        self, op_type: str, outputs: int, *others: "Operand | None", **attributes: Any
    ) -> list["Tensor"]:
        inputs = [None if other is None else self.beside(other) for other in (self, *others)]
        return self.graph.node(op_type, inputs, outputs, attributes)

    def beside(self, other: Operand) -> "Tensor":
        if isinstance(other, Tensor):
            return other
        if isinstance(other, np.ndarray):
            return self.graph.constant(other)
        return self.graph.constant(np.asarray(other).astype(self.dtype))

    def cast(self, dtype: DTypeLike) -> "Tensor":
        return self if self.dtype == dtype else self.apply("Cast", to=_onnx_type(dtype))

    def reshape(self, *shape: int) -> "Tensor":
        if shape == self.shape:
            return self
        if 0 not in shape:
            result = self.apply("Reshape", integers(shape))
            if math.prod(result.shape) == math.prod(self.shape):
                return result
        raise ValueError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")

    def unsqueeze(self, axis: int) -> "Tensor":
        axis = self.axis(axis, added=1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, axis: int) -> "Tensor":
        axis = self.axis(axis)
        return self.reshape(*self.shape[:axis], *self.shape[axis + 1 :])

    def along(self, axis: int, rank: int) -> "Tensor":
        """A vector, shaped to broadcast along one axis of `rank`."""
        return self.reshape(-1, *[1] * (rank - 1 - axis)) if axis < rank - 1 else self

    def transpose(self, *order: int) -> "Tensor":
        if sorted(order) != list(range(self.rank)):
            raise ValueError(f"{list(order)} is no order of {self.rank} axes")
        return self if list(order) == sorted(order) else self.apply("Transpose", perm=order)

    def move_axis(self, source: int, destination: int) -> "Tensor":
        order = list(range(self.rank))
        order.insert(self.axis(destination), order.pop(self.axis(source)))
        return self.transpose(*order)

    def expand(self, *shape: int) -> "Tensor":
        return self if shape == self.shape else self.apply("Expand", integers(shape))

    def slice(self, axis: int, start: int | None, stop: int | None, step: int = 1) -> "Tensor":
        """By Python's rules."""
        whole = range(self.shape[self.axis(axis)])
        part = whole[start:stop:step]
        if not part:
            raise ValueError(f"the slice {start}:{stop} of axis {axis} is empty")
        if part == whole:
            return self
        end = part.stop if part.stop >= 0 else -len(whole) - 1
        bounds = (part.start, end, self.axis(axis), step)
        return self.apply("Slice", *(integers([number]) for number in bounds))

    def concat(self, axis: int, *others: "Tensor") -> "Tensor":
        return self.apply("Concat", *others, axis=self.axis(axis)) if others else self

    def reduce(self, op_type: str, axes: Sequence[int], keep: bool = True) -> "Tensor":
        if op_type == "ReduceSum":
            return self.apply(op_type, integers(axes), keepdims=int(keep))
        return self.apply(op_type, axes=list(axes), keepdims=int(keep))

    def where(self, chosen: Operand, otherwise: Operand) -> "Tensor":
        """This tensor is the condition. One of the others must be a tensor."""
        model = chosen if isinstance(chosen, Tensor) else otherwise
        assert isinstance(model, Tensor)
        return self.apply("Where", model.beside(chosen), model.beside(otherwise))

    def __add__(self, other: Operand) -> "Tensor":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Tensor":
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> "Tensor":
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return self.apply("Div", other)

    def __lt__(self, other: "Tensor | float") -> "Tensor":
        return self.apply("Less", other)

    def __gt__(self, other: "Tensor | float") -> "Tensor":
        return self.apply("Greater", other)

    def __and__(self, other: "Tensor") -> "Tensor":
        return self.apply("And", other)

    def __invert__(self) -> "Tensor":
        return self.apply("Not")


class Builder:
    """The same operation on the same tensors is written once, as layers repeat their masks."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.node_name = ""  # New nodes are named after it.
        self._graph = onnx.GraphProto(name="mxnet")
        self._functions: dict[str, onnx.FunctionProto] = {}
        self._reserved = set(reserved)
        self._uses = Counter[str]()
        self._small: dict[str, onnx.TensorProto] = {}
        self._weights: dict[str, Array] = {}
        self._known: dict[tuple[Any, ...], list[Tensor]] = {}

    def input(self, name: str, shape: Sequence[int], dtype: str) -> Tensor:
        tensor = Tensor(self, name, tuple(shape), np.dtype(dtype))
        self._graph.input.append(_value_info(tensor, name))
        return tensor

    def constant(self, data: ArrayLike) -> Tensor:
        array = np.asarray(data)
        is_small = array.nbytes <= _LARGEST_INLINE
        key = (array.dtype, array.shape, array.tobytes() if is_small else len(self._known))
        if key not in self._known:
            name = self._new_name("constant")
            if is_small:
                self._small[name] = numpy_helper.from_array(array, name)
            else:
                self._weights[name] = array
            self._known[key] = [Tensor(self, name, array.shape, array.dtype)]
        return self._known[key][0]

    def full(self, shape: Sequence[int], value: float, dtype: DTypeLike) -> Tensor:
        return self.constant(np.asarray(value).astype(dtype)).expand(*shape)

    def positions(self, count: int, dtype: DTypeLike = np.int64) -> Tensor:
        check_size([count])
        first, end, step = (self.constant(np.int64(number)) for number in (0, count, 1))
        return first.apply("Range", end, step).cast(dtype)

    def node(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        outputs: int,
        attributes: Mapping[str, Any],
    ) -> list[Tensor]:
        key = (op_type, tuple(inputs), outputs, repr(attributes))
        if key not in self._known:
            node = self._add(op_type, inputs, outputs, attributes)
            self._known[key] = self._infer(node, [tensor for tensor in inputs if tensor])
        return self._known[key]

    def call(self, function: onnx.FunctionProto, inputs: Sequence[Tensor], like: Tensor) -> Tensor:
        """Its result has the shape and the type of `like`."""
        self._functions[function.name] = function
        node = self._add(function.name, inputs, 1, {"domain": function.domain})
        self._graph.value_info.append(_value_info(like, node.output[0]))
        return Tensor(self, node.output[0], like.shape, like.dtype)

    def output(self, name: str, tensor: Tensor) -> None:
        self._graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self._graph.output.append(_value_info(tensor, name))

    def save(self, path: Path) -> None:
        """The weights go to a file beside it, since ONNX's own holds at most 2 GB."""
        domains = {"": OPSET} | {function.domain: 1 for function in self._functions.values()}
        model = helper.make_model(
            self._graph,
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid(*domain) for domain in domains.items()],
            functions=list(self._functions.values()),
        )
        model.graph.initializer.extend(self._small.values())
        data_path = path.with_suffix(".data")
        with data_path.open("wb") as file:
            for name, array in self._weights.items():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensor = model.graph.initializer.add(
                    name=name, dims=array.shape, data_type=_onnx_type(array.dtype)
                )
                tensor.data_location = onnx.TensorProto.EXTERNAL
                place = {"location": data_path.name, "offset": file.tell(), "length": array.nbytes}
                for key, value in place.items():
                    tensor.external_data.add(key=key, value=str(value))
                file.write(np.ascontiguousarray(array).data)
        path.write_bytes(model.SerializeToString())

    def _add(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        outputs: int,
        attributes: Mapping[str, Any],
    ) -> onnx.NodeProto:
        if len(self._graph.node) >= _MOST_NODES:
            raise ValueError(f"the model would have more than {_MOST_NODES} nodes")
        sources = [tensor.name if tensor else "" for tensor in inputs]
        results = [self._new_name("tensor") for _ in range(outputs)]
        name = self._new_name(self.node_name)
        self._graph.node.append(helper.make_node(op_type, sources, results, name, **attributes))
        return self._graph.node[-1]

    def _infer(self, node: onnx.NodeProto, inputs: list[Tensor]) -> list[Tensor]:
        types = {tensor.name: _value_info(tensor, tensor.name).type for tensor in inputs}
        data = {name: self._small[name] for name in types if name in self._small}
        schema = onnx.defs.get_schema(node.op_type, OPSET)
        try:
            inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
            raise ValueError(last_line(error)) from error
        results = []
        for name in node.output:
            kind = inferred[name].tensor_type
            shape = tuple(dim.dim_value for dim in kind.shape.dim)
            check_size(shape if kind.HasField("shape") else [0])
            results.append(
                Tensor(self, name, shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))
            )
        return results

    def _new_name(self, stem: str) -> str:
        name = stem
        while not name or name in self._reserved:
            self._uses[stem] += 1
            name = f"{stem}.{self._uses[stem]}"
        self._reserved.add(name)
        return name


def _onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_info(tensor: Tensor, name: str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _onnx_type(tensor.dtype), tensor.shape)
