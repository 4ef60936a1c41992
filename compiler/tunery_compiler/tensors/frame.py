"""The state of a VM function that is being written: its calls, its checks and its scopes."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import te, tirx

from tunery.documents.manifest import KernelCall
from tunery.errors import InputError, TuneryError, quoted
from tunery_compiler.target import Target
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.bytecode import Assembler
from tunery_compiler.tensors.instructions import Count, InPlace, Sizes, Slot, VmRegister
from tunery_compiler.tensors.node_info import NodeInfo
from tunery_compiler.tensors.placement import suits_gpu
from tunery_compiler.tensors.scalars import Size, Value
from tunery_compiler.tensors.serial import TENSOR_LOAD, Code
from tunery_compiler.tensors.size_block import SizeBlock
from tunery_compiler.tensors.tensor import Tensor
from tunery_compiler.tir.functions import ON_GPU, SCHEDULED
from tunery_compiler.tir.program import Program


@dataclass
class DefaultKernels:
    """Those without a template, with their names. Equal ones are one."""

    names: dict[Any, str] = field(default_factory=dict)

    def add(self, function: Any, label: str) -> str:
        key = tvm_ffi.StructuralKey(function.without_attr("global_symbol"))
        return self.names.setdefault(key, f"{label}_{len(self.names)}")

    def functions(self) -> list[Any]:
        return [key.key.with_attr("global_symbol", name) for key, name in self.names.items()]


@dataclass
class _Scope:
    """The function, a branch or a loop's body, with what is known of sizes in it."""

    counts: dict[tuple[int | Slot, ...], Count] = field(default_factory=dict)  # By shape.
    sizes: dict[Any, Size] = field(default_factory=dict)  # By their expressions.
    checked: set[Any] = field(default_factory=set)
    block: SizeBlock | None = None  # While it can still take more.

    def inner(self) -> "_Scope":
        return _Scope(dict(self.counts), dict(self.sizes), set(self.checked))


class Frame:
    def __init__(self, kernels: DefaultKernels, target: Target) -> None:
        self.assembler = Assembler()
        self.node, self.scope = NodeInfo(), _Scope()
        self.parameters: list[Any] = []  # What the function takes after its inputs.
        self.calls: list[KernelCall] = []
        self._kernels, self._target = kernels, target
        self._tensors: dict[str, Tensor] = {}  # By their placeholders' names.
        self._slots: dict[Any, Slot] = {}
        self._blocks: list[tuple[SizeBlock, KernelCall]] = []
        self._checks: list[tuple[Value, str, NodeInfo]] = []
        self._work: Sequence[Size] | None = None
        self._covered: list[str] = []

    @contextlib.contextmanager
    def serial(self, label: str = "") -> Iterator[Code]:
        code = Code(Program(threaded=self._target.threads > 1), self._tensor_of)
        with self.reading(None):
            yield code
        self._call(code.program.finish("serial"), list(code.memories), label, [])

    def finish(self, results: Sequence[VmRegister]) -> Assembler:
        self.flush_checks()
        self.assembler.end(results)
        for block, call in self._blocks:  # The plan has added the sizes of its storages to them.
            call.kernel = block.call.function = self._kernels.add(block.function(), "sizes")
        return self.assembler

    # Sizes

    def slots_of(self, shape: Sequence[Size]) -> tuple[int | Slot, ...]:
        return tuple(size if s.is_known(size) else self._slots[size.expression] for size in shape)

    def from_slots(self, sizes: Sizes, is_data: bool) -> tuple[Size, ...]:
        """Those that the VM has just written."""
        for slot in (size for size in sizes if isinstance(size, Slot)):
            slot.is_data, self._slots[slot.variable] = is_data, slot
            self.end_size_block()
        return tuple(s.Scalar(n.variable) if isinstance(n, Slot) else n for n in sizes)

    def reads_data(self, value: Value) -> bool:
        loads: list[Any] = []
        if not s.is_plain(value):
            tvm_ffi.structural_walk(value.expression, (tvm.ir.Call, loads.append))
        return any(call.op.same_as(TENSOR_LOAD) for call in loads)

    def computed(self, size: Size) -> Size:
        """`size` follows from other sizes alone."""
        if s.is_plain(size):
            return size
        if (key := tvm_ffi.StructuralKey(size.expression)) not in self.scope.sizes:
            slot = self.size_block().compute(size)
            self._slots[slot.variable], self.scope.sizes[key] = slot, s.Scalar(slot.variable)
        return self.scope.sizes[key]

    def size_block(self) -> SizeBlock:
        if self.scope.block is None:
            self.flush_checks()
            self.scope.block = SizeBlock(self.assembler, self._slots)
            self.calls.append(KernelCall(kernel="", nodes=[]))
            self._blocks.append((self.scope.block, self.calls[-1]))
        return self.scope.block

    def end_size_block(self) -> None:
        """Later sizes need what has been written since it began."""
        self.scope.block = None

    # Checks

    def require_sizes(self, condition: Value, message: str) -> None:
        """`condition` follows from sizes alone."""
        key = tvm_ffi.StructuralKey(s.expression_of(condition, "bool"))
        if condition is not True and key not in self.scope.checked:
            self.scope.checked.add(key)
            self.size_block().require(condition, message)

    def require(self, condition: Value, problem: str) -> None:
        """It is checked before any kernel that is called later."""
        if self.reads_data(condition):
            self._checks.append((condition, problem, self.node))
            self.end_size_block()
        elif not s.is_known(condition):
            self.require_sizes(condition, _refusal(self.node, problem))
        elif not condition:
            advice = "Check the input shapes, or export the model again."
            raise InputError("invalid_model", f"{_refusal(self.node, problem)} {advice}")

    def require_shape(self, found: Sequence[Size], wanted: Sequence[Size], what: str) -> None:
        problem = f"{what} has shape {_describe(found)}, and would need {_describe(wanted)}"
        self.require(len(found) == len(wanted), problem)
        self.require(s.all_of(x == y for x, y in zip(found, wanted, strict=True)), problem)

    def require_within(self, tensor: Tensor, start: Size, stop: Size, what: str) -> None:
        bounds = f"{start} to {stop - 1}" if s.is_known(start, stop) else "of its axis"
        problem = f"{what} is outside the range {bounds}"
        self.require_each(tensor, lambda value: s.is_within(value, start, stop), problem, stop)

    def require_each(
        self, tensor: Tensor, holds: Callable[[Any], Any], problem: str, bound: Size = 0
    ) -> None:
        """For integers. `holds` may be given them all in an array, if its `bound` is known."""
        if tensor.data is not None and s.is_known(bound):
            self.require(bool(np.all(holds(tensor.data))), problem)
        elif not tensor.is_empty:
            with self.serial("check") as code, code.each(tensor.shape) as index:
                value = code.let(s.cast(tensor[index], "int64"))
                code.require(holds(value), _refusal(self.node, problem))

    def flush_checks(self) -> None:
        checks, self._checks = self._checks, []
        if checks:
            with self.working_on(checks[0][2]), self.serial("check") as code:
                for condition, problem, node in checks:
                    code.require(condition, _refusal(node, problem))

    def refuse(self, message: str) -> None:
        """Ends any run that comes here."""
        with self.serial("check") as code:
            code.require(False, message)

    def unsupported(self, form: str) -> InputError:
        return InputError(
            "unsupported_operator",
            f"Tunery cannot compile {self.node.operator} with {form} "
            f"({quoted(self.node.sources)}). Export the model without that.",
        )

    # For tensors and control flow

    def call(
        self,
        kernel: str,
        arguments: Sequence[VmRegister | Slot | int],
        covered: list[str],
        in_place: InPlace | None = None,
    ) -> None:
        self.flush_checks()
        self.assembler.call(kernel, arguments, in_place)
        nodes = dict.fromkeys([*covered, *self.node.sources])
        self.calls.append(KernelCall(kernel=kernel, nodes=list(nodes)))

    @contextlib.contextmanager
    def working_on(self, node: NodeInfo) -> Iterator[None]:
        outer, self.node = self.node, node
        yield
        self.node = outer

    @contextlib.contextmanager
    def inner_scope(self) -> Iterator[None]:
        outer, self.scope = self.scope, self.scope.inner()
        yield
        self.flush_checks()
        self.scope = outer

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        self.flush_checks()
        self.end_size_block()
        before = self.node, self.scope.inner(), self._work, self._covered
        calls, blocks = len(self.calls), len(self._blocks)
        try:
            with self.assembler.undone_on_error():
                yield
        except Exception:
            self.node, self.scope, self._work, self._covered = before
            del self.calls[calls:], self._blocks[blocks:], self._checks[:]
            raise

    @contextlib.contextmanager
    def reading(self, work: Sequence[Size] | None) -> Iterator[list[str]]:
        """While a kernel is written whose loops are `work`. Yields the nodes that it absorbs."""
        outer = self._work, self._covered
        self._work, self._covered = work, []
        yield self._covered
        self._work, self._covered = outer

    def reads_once(self, tensor: Tensor) -> bool:
        """Whether the kernel has no more steps than the tensor has elements."""
        if self._work is None:
            return False
        work, size = (_magnitude(shape) for shape in (self._work, tensor.shape))
        return work[0] <= size[0] and work[1] <= size[1]

    def cover(self, node: NodeInfo) -> None:
        self._covered += node.sources

    def placeholder(self, tensor: Tensor) -> Any:
        name = f"tensor{len(self._tensors)}"
        self._tensors[name] = tensor
        return te.placeholder(tuple(map(s.expression_of, tensor.shape)), tensor.dtype, name)

    def _tensor_of(self, placeholder: Any) -> Tensor:
        return self._tensors[placeholder.op.name]

    def _call(self, function: Any, tensors: list[Tensor], label: str, covered: list[str]) -> None:
        """The kernel takes the sizes that it uses, and then the tensors."""
        used = [size.expression for t in tensors for size in t.shape if not s.is_known(size)]
        if self._slots:
            tvm_ffi.structural_walk(function.body, (tvm.ir.Var, used.append))
        sizes = [size for size in dict.fromkeys(used) if size in self._slots]
        function = tirx.PrimFunc([*sizes, *function.params], function.body, attrs=function.attrs)
        gpu = self._target.hardware.gpu
        if on_gpu := gpu and not sizes and suits_gpu(function, gpu):
            function = function.with_attr(ON_GPU, True)
        name = self._kernels.add(function, label or self.node.operator.lower())
        slots, registers = [self._slots[size] for size in sizes], [t.register for t in tensors]
        if on_gpu or not gpu:
            self.call(name, [*slots, *registers], covered)
            return
        self.flush_checks()
        # A scheduled kernel writes its last tensor, and a serial one any that is no constant.
        written = tensors[-1:] if SCHEDULED in function.attrs else tensors
        changing = [tensor.register for tensor in written if tensor.data is None]
        with self.assembler.on_host(registers, changing) as copies:
            self.call(name, [*slots, *copies], covered)


def is_misfit(error: TuneryError) -> bool:
    """Whether it says that a node cannot take its inputs, rather than what Tunery lacks."""
    return error.code == "invalid_model"


def _describe(shape: Sequence[Size]) -> str:
    return f"[{', '.join(str(size) if s.is_known(size) else '?' for size in shape)}]"


def _refusal(node: NodeInfo, problem: str) -> str:
    return f"{node.operator} node {quoted(node.sources)} cannot take its inputs: {problem}."


def _magnitude(shape: Sequence[Size]) -> tuple[int, int]:
    known = [size for size in shape if s.is_known(size)]
    return len(shape) - len(known), math.prod(known)
