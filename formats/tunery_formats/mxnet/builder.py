"""Builds an ONNX graph in which every tensor's type and rank is known, and each size's source."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from tunery.arrays import Array
from tunery.documents import InputTensor
from tunery_formats.mxnet.inference import OPSET, infer, onnx_type
from tunery_formats.mxnet.sizes import (
    Axis,
    Formula,
    Open,
    Shape,
    Size,
    check_size,
    is_fixed,
    product,
    typical,
    typical_shape,
)

_IR_VERSION = 8
_LARGEST_INLINE = 1024  # In bytes. Bigger constants are weights, which decide no shape.
_ALIGNMENT = 64
_MOST_NODES = 200_000
_FARTHEST = 2**63 - 1

# A number or a size takes the type of the tensor beside it.
Operand: TypeAlias = "Tensor | Array | float | Open"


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
        if isinstance(other, Open):
            return self.graph.size(other).cast(self.dtype)
        if isinstance(other, np.ndarray):
            return self.graph.constant(other)
        return self.graph.constant(np.asarray(other).astype(self.dtype))

    def cast(self, dtype: DTypeLike) -> "Tensor":
        return self if self.dtype == dtype else self.apply("Cast", to=onnx_type(dtype))

    def known_as(self, *shape: Size) -> "Tensor":
        """ONNX infers no sizes from a list that the graph computes."""
        fits = typical_shape(shape) == typical_shape(self.shape)
        return replace(self, shape=shape) if fits else self

    def reshape(self, *shape: Size) -> "Tensor":
        if shape.count(-1) == 1 and 0 not in shape and not is_fixed(*self.shape, *shape):
            rest = product(self.shape) // product(size for size in shape if size != -1)
            shape = tuple(rest if size == -1 else size for size in shape)
        if shape == self.shape:
            return self
        if 0 not in shape:
            allows_zero = None if is_fixed(*shape) else 1
            result = self.apply("Reshape", self.graph.sizes(shape), allowzero=allows_zero)
            if typical(product(result.shape)) == typical(product(self.shape)):
                return result.known_as(*shape)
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

    def expand(self, *shape: Size) -> "Tensor":
        if shape == self.shape:
            return self
        return self.apply("Expand", self.graph.sizes(shape)).known_as(*shape)

    def slice(self, axis: int, start: Size | None, stop: Size | None, step: int = 1) -> "Tensor":
        """By Python's rules."""
        size = self.shape[self.axis(axis)]
        if isinstance(size, Open) or isinstance(start, Open) or isinstance(stop, Open):
            return self._open_slice(self.axis(axis), start, stop, step)
        whole = range(size)
        part = whole[start:stop:step]
        if not part:
            raise ValueError(f"the slice {start}:{stop} of axis {axis} is empty")
        if part == whole:
            return self
        end = part.stop if part.stop >= 0 else -len(whole) - 1
        bounds = (part.start, end, self.axis(axis), step)
        return self.apply("Slice", *(integers([number]) for number in bounds))

    def _open_slice(self, axis: int, start: Size | None, stop: Size | None, step: int) -> "Tensor":
        if start in (None, 0) and stop in (None, self.shape[axis]) and step == 1:
            return self
        first, end = (0, _FARTHEST) if step > 0 else (-1, -_FARTHEST - 1)
        bounds = (first if start is None else start, end if stop is None else stop, axis, step)
        part = self.apply("Slice", *(self.graph.sizes([bound]) for bound in bounds))
        return part.known_as(*self.shape[:axis], part.shape[axis], *self.shape[axis + 1 :])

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
        self._inputs_sizes: dict[str, Open] = {}
        self._tensors: dict[str, Tensor] = {}
        self._typical_values: dict[str, onnx.TensorProto] = {}
        self.doubts = 0  # How often shapes that must be equal were only typically so.

    def input(self, spec: InputTensor) -> Tensor:
        shape: list[Size] = []
        for index, size in enumerate(spec.shape):
            if isinstance(size, int):
                shape.append(size)
            else:
                own = Open((Axis(spec.name, index, size.typical),))
                shape.append(self._inputs_sizes.setdefault(size.name, own))
        tensor = self._tensor(spec.name, tuple(shape), np.dtype(spec.dtype))
        self._graph.input.append(self._value_info(tensor, spec.name))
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

    def size(self, size: Size) -> Tensor:
        """As an int64 scalar."""
        if not isinstance(size, Open):
            return self.constant(np.int64(size))
        value = functools.reduce(Tensor.__mul__, map(self._factor, size.factors))
        value = value if size.multiple == 1 else value * size.multiple
        self._typical_values[value.name] = numpy_helper.from_array(np.array(typical(size)))
        return value

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        values = integers(typical_shape(sizes))
        if is_fixed(*sizes):
            return self.constant(values)
        first, *others = (self.size(size).reshape(1) for size in sizes)
        joined = first.concat(0, *others)
        self._typical_values[joined.name] = numpy_helper.from_array(values)
        return joined

    def full(self, shape: Sequence[Size], value: float, dtype: DTypeLike) -> Tensor:
        return self.constant(np.asarray(value).astype(dtype)).expand(*shape)

    def positions(self, count: Size, dtype: DTypeLike = np.int64) -> Tensor:
        check_size([count])
        return self.size(0).apply("Range", self.size(count), 1).known_as(count).cast(dtype)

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
            kinds = {tensor.name: (tensor.shape, tensor.dtype) for tensor in inputs if tensor}
            results = zip(
                node.output, infer(node, kinds, self._small, self._typical_values), strict=True
            )
            self._known[key] = [self._tensor(name, *kind) for name, kind in results]
        return self._known[key]

    def call(self, function: onnx.FunctionProto, inputs: Sequence[Tensor], like: Tensor) -> Tensor:
        """Its result has the shape and the type of `like`."""
        self._functions[function.name] = function
        node = self._add(function.name, inputs, 1, {"domain": function.domain})
        self._graph.value_info.append(self._value_info(like, node.output[0]))
        return Tensor(self, node.output[0], like.shape, like.dtype)

    def output(self, name: str, tensor: Tensor) -> None:
        self._graph.node.append(helper.make_node("Identity", [tensor.name], [name]))
        self._graph.output.append(self._value_info(tensor, name))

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
                    name=name, dims=array.shape, data_type=onnx_type(array.dtype)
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

    def _tensor(self, name: str, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        self._tensors[name] = Tensor(self, name, shape, dtype)
        return self._tensors[name]

    def _factor(self, factor: Axis | Formula) -> Tensor:
        if isinstance(factor, Axis):
            return self._tensors[factor.tensor].apply("Shape").apply("Gather", factor.index)
        return self.size(factor.first).apply(factor.op_type, self.size(factor.second))

    def _value_info(self, tensor: Tensor, name: str) -> onnx.ValueInfoProto:
        names = {size: name for name, size in self._inputs_sizes.items()}
        shape = [names.get(size) if isinstance(size, Open) else size for size in tensor.shape]
        return helper.make_tensor_value_info(name, onnx_type(tensor.dtype), shape)

    def _new_name(self, stem: str) -> str:
        name = stem
        while not name or name in self._reserved:
            self._uses[stem] += 1
            name = f"{stem}.{self._uses[stem]}"
        self._reserved.add(name)
        return name
