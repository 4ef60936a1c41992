"""Questions about nodes and values that every pass asks."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tunery.arrays import Array
from tunery.errors import InputError, quoted
from tunery_compiler.kernels.routines.routine import Routine
from tunery_compiler.tensors.node_info import NodeInfo
from tunery_compiler.workloads import Chain, Workload, dims
from tunery_compiler.workloads.dims import Dim, Open, Symbol
from tunery_compiler.workloads.signature import Arguments, Shape, Signature, TensorType

KERNEL_DOMAIN = "tunery"
SIZES = "Sizes"  # A node with no inputs, whose result holds open sizes.
MEASURE = (
    "Measure"  # One that passes a tensor on, and names those of its sizes that depend on data.
)
UNFOLD = "Unfold"  # One that copies out the windows along an axis.
IN_BFLOAT16 = "InBfloat16"  # One that rounds float32 to the nearest value that bfloat16 has.
RESHAPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
FLOATS_OF_16_BITS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_LEAST_FACTOR = 1e-6  # Moving a more extreme one elsewhere could overflow.


@dataclass
class KernelOp:
    """What a kernel node computes. The node's inputs are the workload's, then its operands."""

    workload: Workload
    weights: Array | None = None
    sizes: dict[Symbol, Dim] = field(default_factory=dict)  # The graph's, for the workload's names.


@dataclass
class ChainOp:
    """Kernel nodes that one kernel could compute."""

    workload: Chain
    members: list[ir.Node]


class _OpenDim(ir.SymbolicDim):
    def __init__(self, size: Open) -> None:
        super().__init__(str(size))
        self.size = size


def kernel_of(node: ir.Node) -> KernelOp | None:
    return node.meta.get("kernel")


def chain_of(node: ir.Node) -> ChainOp | None:
    return node.meta.get("chain")


def arguments_of(node: ir.Node, kernel: KernelOp) -> Arguments[Any]:
    """The values that a kernel node takes and gives. Its constants are arrays."""
    values, count = tuple(operands(node)), len(kernel.workload.signature.inputs)
    weights = () if kernel.weights is None else (kernel.weights,)
    return Arguments(values[:count], weights, values[count:], tuple(node.outputs))


def signature_of(node: ir.Node, kernel: KernelOp) -> Signature:
    """As the graph has it. It differs from the workload's only in shapes of the same sizes."""

    def type_of(each: ir.Value | Array) -> TensorType:
        return (
            TensorType(shape(each), dtype(each))
            if isinstance(each, ir.Value)
            else TensorType.of(each)
        )

    return Signature(*arguments_of(node, kernel).map(type_of).roles)


def is_storage_cast(node: ir.Node) -> bool:
    """Whether it is a Cast that the model lacks, to or from the type that a kernel keeps."""
    return node.meta.get("is_storage_cast", False)


def routine_of(node: ir.Node) -> Routine | None:
    return node.meta.get("routine")


def name_of(node: ir.Node, position: int) -> str:
    """For users, who need one also where the file has none."""
    return node.name or f"{node.op_type}#{position}"


def sources_of(node: ir.Node) -> list[str]:
    """The names of the uploaded model's nodes that this one stands for."""
    return node.meta.setdefault("sources", [])


def described(node: ir.Node) -> NodeInfo:
    """As its converter knows it."""
    return NodeInfo(node.op_type, sources_of(node), node.version or 0, len(node.outputs))


def misfit(error: InputError, outputs: int) -> ir.Graph:
    """Stands for a branch that does not fit its inputs. Only a run that takes it is refused."""
    results = [ir.Value(name=new_name()) for _ in range(outputs)]
    node = own_node("Misfit", [], results, message=error.message)
    return ir.Graph([], node.outputs, nodes=[node], name=new_name())


def misfit_of(node: ir.Node) -> InputError | None:
    message = attribute(node, "message", "")
    return InputError("invalid_model", message) if is_own(node, "Misfit") else None


def own_node(
    op_type: str, inputs: Sequence[ir.Value], outputs: Sequence[ir.Value], **attributes: Any
) -> ir.Node:
    """Of an operator that only the compiler has."""
    node = ir.node(op_type, inputs, attributes, domain=KERNEL_DOMAIN, outputs=outputs, version=1)
    node.meta["is_own"] = True  # An upload can have any domain.
    return node


def is_own(node: ir.Node, *op_types: str) -> bool:
    return node.op_type in op_types and node.meta.get("is_own", False)


def absorb(node: ir.Node, others: Iterable[ir.Node]) -> None:
    names = [name for member in (node, *others) for name in sources_of(member)]
    node.meta["sources"] = list(dict.fromkeys(names))


def new_name() -> str:
    return uuid.uuid4().hex  # No such name reaches an artifact.


def opset_of(node: ir.Node) -> int:
    """Passes and inlined functions write nodes of other opsets than the model's."""
    assert node.version is not None
    return node.version


def schema_of(node: ir.Node) -> Any:
    """None for an operator that ONNX does not know."""
    is_known = node.domain == "" and onnx.defs.has(node.op_type, opset_of(node))
    return onnx.defs.get_schema(node.op_type, opset_of(node)) if is_known else None


def operator_of(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}".lstrip(".")


def is_operator(node: ir.Node, *op_types: str) -> bool:
    return node.domain == "" and node.op_type in op_types


def find(graph: ir.Graph, *op_types: str) -> Iterator[ir.Node]:
    return (node for node in graph if is_operator(node, *op_types))


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def operands(node: ir.Node) -> list[ir.Value]:
    """The inputs that are present."""
    return [value for value in node.inputs if value is not None]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def constant(value: ir.Value | None) -> Array | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def unrounded(value: ir.Value | None) -> Array | None:
    """A constant, in float32 if it has 16 bits, and as it was computed before it was rounded."""
    if value is None or value.dtype not in FLOATS_OF_16_BITS or (data := constant(value)) is None:
        return constant(value)
    return value.meta["unrounded"] if "unrounded" in value.meta else data.astype("float32")


def holds_open_sizes(value: ir.Value) -> bool:
    return "sizes" in value.meta


def integers(value: ir.Value | None) -> Array | None:
    """Its elements as an array of Dims, if it is a constant of integers or a list of open sizes."""
    if value is not None and holds_open_sizes(value):
        return value.meta["sizes"]
    data = constant(value)
    return data.astype(object) if data is not None and data.dtype.kind in "biu" else None


def sizes_node(value: ir.Value, sizes: Array) -> ir.Node:
    """It gives `value`, which holds `sizes`."""
    value.meta["sizes"], value.shape = sizes, ir.Shape(sizes.shape)
    return own_node(SIZES, [], [value])


def setting(
    node: ir.Node, position: int, name: str = "", default: Iterable[Dim] | None = None
) -> list[Dim] | None:
    """An input of integers, which was the attribute `name` in older opsets. None if it is data."""
    if (value := [*node.inputs, *[None] * position, None][position]) is None:
        found = attribute(node, name, default)
        return None if found is None else list(found)
    data = integers(value)
    return None if data is None else data.ravel().tolist()


def fixed_setting(
    node: ir.Node, position: int, name: str = "", default: Iterable[int] | None = None
) -> list[int] | None:
    found = setting(node, position, name, default)
    numbers = [size for size in found or () if isinstance(size, int)]
    return numbers if numbers == found else None


def order_of(transpose: ir.Node) -> list[int]:
    backwards = reversed(range(len(shape(transpose.outputs[0]))))
    return list(attribute(transpose, "perm", backwards))


def scales_of(resize: ir.Node) -> Array | None:
    given = resize.inputs[2 if opset_of(resize) >= 11 else 1 :]
    return constant(given[0]) if given else np.asarray(attribute(resize, "scales", ()))


def number(value: ir.Value) -> float | None:
    """Its value, if it is a constant with one element."""
    tensor = value.const_value
    return float(tensor.numpy().item()) if tensor is not None and tensor.size == 1 else None


def with_number(node: ir.Node) -> tuple[ir.Value, float] | None:
    """If one of its two inputs is a number that adds no axis: the other input, and the number."""
    first, second = operands(node)
    for data, other in ((first, second), (second, first)):
        found = number(other)
        if found is not None and has_shape(data) and len(shape(other)) <= len(shape(data)):
            return data, found
    return None


def scaling(node: ir.Node) -> tuple[ir.Value, float] | None:
    """If it multiplies or divides by an ordinary number: its other input, and the factor."""
    found = with_number(node) if is_operator(node, "Mul", "Div") else None
    if found is None or not _LEAST_FACTOR < abs(found[1]) < 1 / _LEAST_FACTOR:
        return None
    if node.op_type == "Mul":
        return found
    return (found[0], 1 / found[1]) if found[0] is node.inputs[0] else None


def reduced_axes(node: ir.Node) -> list[int] | None:
    """Those that a Reduce node names, counted from the first and in order."""
    data, *axes_input = operands(node)
    axes = constant(axes_input[0]) if axes_input else attribute(node, "axes")
    if axes is None or not has_elements(data):
        return None
    return sorted({int(axis) % len(shape(data)) for axis in axes})


def set_constant(value: ir.Value, tensor: ir.TensorProtocol) -> None:
    value.const_value, value.dtype = tensor, tensor.dtype
    value.shape = ir.Shape(tensor.shape.numpy())


def has_shape(value: ir.Value) -> bool:
    """Whether each of its sizes is a number or has a name."""
    return value.shape is not None and all(isinstance(n, int | _OpenDim) for n in value.shape)


def is_fixed(value: ir.Value) -> bool:
    return value.shape is not None and value.shape.is_static()


def shape(value: ir.Value) -> Shape:
    assert has_shape(value)
    return tuple(size for size in known_sizes(value) if size is not None)


def fixed_shape(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()


def known_sizes(value: ir.Value) -> list[Dim | None]:
    """None for those without a name. Its rank must be known."""
    assert value.shape is not None
    return [
        size.size if isinstance(size, _OpenDim) else size if isinstance(size, int) else None
        for size in value.shape
    ]


def set_shape(value: ir.Value, sizes: Iterable[Dim | None]) -> None:
    value.shape = ir.Shape(_OpenDim(size) if isinstance(size, Open) else size for size in sizes)


def pattern(value: ir.Value) -> list[int | None] | None:
    """As much of a tensor's shape as is fixed."""
    if value.shape is None or not isinstance(value.type, ir.TensorType):
        return None
    return [size if isinstance(size, int) else None for size in value.shape]


def dtype(value: ir.Value) -> str:
    assert value.dtype is not None
    return value.dtype.numpy().name


def has_elements(value: ir.Value) -> bool:
    """Whether it has a shape, and that is not empty in every run."""
    return has_shape(value) and 0 not in shape(value)


def suits_templates(node: ir.Node, kind: ir.DataType = ir.DataType.FLOAT) -> bool:
    """Whether it has one result, and that and its data are of this kind and have elements."""
    return not any(map(is_used, node.outputs[1:])) and all(
        value.dtype == kind and has_elements(value)
        for value in (operands(node)[0], node.outputs[0])
    )


def varies_by_channel_only(operand: Shape, result: Shape) -> bool:
    """Whether an operand broadcasts to `result` along all axes but, at most, the last."""
    return len(operand) <= len(result) and (
        dims.product(operand) == 1 or dims.product(operand) == operand[-1] == result[-1]
    )


def describe_inputs(node: ir.Node) -> str:
    return ", ".join(f"{value.dtype}".lower() + f"{value.shape}" for value in operands(node))


def invalid(node: ir.Node, given: str, reason: str) -> InputError:
    return InputError(
        "invalid_model",
        f"{node.op_type} node {quoted(sources_of(node))} cannot take {given}: {reason}. "
        "Check the input shapes, or export the model again.",
    )


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def producer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The node that computes `value` at run time, if it is one of `op_types` or none is given."""
    node = value.producer()
    if node is None or node.graph is None or (op_types and not is_operator(node, *op_types)):
        return None
    return node


def sole_consumer(value: ir.Value) -> ir.Node | None:
    consumers = value.consumers()
    if len(consumers) == 1 and not value.is_graph_output() and consumers[0].graph is value.graph:
        return consumers[0]
    return None


def redirect(old: ir.Value, new: ir.Value) -> None:
    source, graph = old.producer(), old.graph
    if old.is_graph_output() and new.graph not in (None, graph):  # It must be the graph's own.
        assert source is not None and isinstance(graph, ir.Graph)
        own = ir.Value(name=new_name(), type=new.type, shape=new.shape)
        copy = ir.node("Identity", [new], outputs=[own], version=13)
        graph.append(copy)
        absorb(copy, [source])
        graph.outputs[:] = [own if value is old else value for value in graph.outputs]
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove(node: ir.Node) -> None:
    """With its subgraphs, so that it no longer counts as a use of anything."""
    assert node.graph is not None
    node.graph.remove(node)
    release([node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())])


def release(users: Iterable[ir.Node]) -> None:
    """They let go of their inputs."""
    for user in users:
        for position in range(len(user.inputs)):
            user.replace_input_with(position, None)


def remove_dead_nodes(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not (any(map(is_used, node.outputs)) or is_own(node, MEASURE)):
            remove(node)
