"""Writes one function of a Relax VM program, and plans its memory."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi

_BUILTIN = "vm.builtin."
_NUMBER, _SLOT = 0, 1  # What a size is, in the VM's codes. When matching, a slot is written.
_CPU = 1  # As a kind of device.
_MACHINE = object()  # Stands for the VM, among a call's arguments.
_MOST_GROWTH = 16  # Memory is not reused for a tensor so many times larger or smaller.


@dataclass(frozen=True)
class Slot:
    """Where the VM keeps a size that only a run shows."""

    number: int


Sizes = Sequence[int | Slot]


@dataclass(eq=False)
class _Memory:
    size: int  # In bytes.
    is_planned: bool
    registers: list["VmRegister"] = field(default_factory=list)


@dataclass(eq=False)
class VmRegister:
    memory: _Memory | None = None
    borrowed: list[_Memory] = field(default_factory=list)  # A branch's result lies in one of them.

    @property
    def memories(self) -> list[_Memory]:
        return [self.memory] if self.memory else self.borrowed


@dataclass(eq=False)
class _Call:
    function: str
    arguments: Sequence[Any]
    result: VmRegister | None = None


@dataclass(eq=False)
class _Label:
    pass


@dataclass(eq=False)
class _Jump:
    to: _Label
    unless: VmRegister | None = None


_Instruction = _Call | _Label | _Jump


class Assembler:
    def __init__(self) -> None:
        self._parameters: list[VmRegister] = []
        self._code: list[_Instruction] = []
        self._heap, self._slots = VmRegister(), 0
        self._loops: list[tuple[_Label, _Label]] = []

    def parameter(self) -> VmRegister:
        self._parameters.append(VmRegister())
        return self._parameters[-1]

    def call(self, kernel: str, arguments: Sequence[VmRegister | Slot]) -> None:
        values = [
            self._builtin("make_prim_value", self._heap, _SLOT, each.number)
            if isinstance(each, Slot)
            else each
            for each in arguments
        ]
        self._code.append(_Call(kernel, values))

    @contextlib.contextmanager
    def on_host(
        self, tensors: Sequence[VmRegister], written: Sequence[VmRegister]
    ) -> Iterator[list[VmRegister]]:
        """Copies of a GPU's tensors, for a kernel that runs on its host."""
        copies = {
            each: self._builtin("to_device", each, _CPU, 0) for each in dict.fromkeys(tensors)
        }
        yield [copies[each] for each in tensors]
        self._code += [
            _Call("runtime.TVMTensorCopyFromTo", [copies[each], each]) for each in written
        ]
        self._code += [_Call(_BUILTIN + "null_value", [], copy) for copy in copies.values()]

    def allocate(self, shape: Sizes, dtype: str, capacity: int | Slot) -> VmRegister:
        """`capacity` is in elements."""
        kind = tvm.DataType(dtype)
        capacity = capacity or 1
        size = capacity * kind.itemsize if isinstance(capacity, int) else 0
        result = self._in(_Memory(size, is_planned=size > 0))
        storage = [_MACHINE, self._shape([capacity]), 0, kind]
        self._code.append(_Call(_BUILTIN + "alloc_storage", [*storage, "global"], result))
        self._code.append(
            _Call(_BUILTIN + "alloc_tensor", [result, 0, self._shape(shape), kind], result)
        )
        return result

    def nothing(self, shape: Sequence[int], dtype: str) -> VmRegister:
        """An empty tensor that the whole function can use. TVM cannot read one from its params."""
        later, self._code = self._code, []
        result = self.allocate(shape, dtype, 0)
        self._code += later
        return result

    def view(self, tensor: VmRegister, shape: Sizes) -> VmRegister:
        """Of as much of the tensor's start as `shape` holds."""
        result = self._in(tensor.memory) if tensor.memory else VmRegister(None, tensor.borrowed)
        self._code.append(_Call(_BUILTIN + "reshape", [tensor, self._shape(shape)], result))
        return result

    def assign(self, variable: VmRegister, tensor: VmRegister, before_loop: bool = False) -> None:
        for memory in tensor.memories:  # No plan can say how long a loop's variable keeps it.
            memory.is_planned = False
        place = self._code.index(self._loops[-1][0]) if before_loop else len(self._code)
        self._code.insert(place, _Call(_BUILTIN + "copy", [tensor], variable))

    def lend(self, result: VmRegister, tensor: VmRegister) -> None:
        """Makes `tensor` a branch's `result`. Its memory is kept for as long as that is used."""
        result.borrowed = list(dict.fromkeys([*result.borrowed, *tensor.memories]))
        self._code.append(_Call(_BUILTIN + "copy", [tensor], result))

    def sizes_of(self, tensor: VmRegister, shape: Sequence[int | None]) -> Sizes:
        """The tensor's shape, with a new slot for each size that is given as None."""
        sizes = [self._slot() if size is None else size for size in shape]
        if None in shape:
            arguments = [tensor, self._heap, *_coded(sizes), "a tensor's sizes"]
            self._code.append(_Call(_BUILTIN + "match_shape", arguments))
        return sizes

    def numbers_in(self, tensor: VmRegister, count: int) -> Sizes:
        return self.sizes_of(self._builtin("tensor_to_shape", tensor), [None] * count)

    @contextlib.contextmanager
    def when(self, condition: VmRegister) -> Iterator[None]:
        end = _Label()
        self._code.append(_Jump(end, unless=self._builtin("read_if_cond", condition)))
        yield
        self._builtin("null_value")  # The VM refuses to skip nothing.
        self._code.append(end)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        start, loops = _Label(), len(self._loops)
        self._code.append(start)
        try:
            yield
        except Exception:
            del self._code[self._code.index(start) :], self._loops[loops:]
            raise

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        """It goes round until `leave_unless` ends it."""
        start, end = _Label(), _Label()
        self._loops.append((start, end))
        self._code.append(start)
        yield
        self._code += [_Jump(start), end]
        self._loops.pop()

    def leave_unless(self, condition: VmRegister) -> None:
        self._code.append(_Jump(self._loops[-1][1], self._builtin("read_if_cond", condition)))

    def finish(self, program: Any, name: str, results: Sequence[VmRegister]) -> None:
        """Add the function to a `relax.ExecBuilder`."""
        result = self._builtin("make_tuple", *results)
        code = _with_memory_plan(self._code)
        if self._slots:
            heap = _Call(_BUILTIN + "alloc_shape_heap", [_MACHINE, self._slots], self._heap)
            code.insert(0, heap)
        numbers = {register: number for number, register in enumerate(self._parameters)}

        def argument(value: Any) -> int:
            if isinstance(value, VmRegister):
                return program.r(numbers.setdefault(value, len(numbers)))
            if value is _MACHINE:
                return program.vm_state()
            if isinstance(value, int):
                return program.imm(value)
            is_shape = isinstance(value, tuple)
            return program.convert_constant(tvm_ffi.Shape(value) if is_shape else value)

        counts = itertools.accumulate((not isinstance(each, _Label) for each in code), initial=0)
        addresses = dict(zip(code, counts, strict=False))
        with program.function(name, len(self._parameters)):
            for each in code:
                if isinstance(each, _Call):
                    arguments = list(map(argument, each.arguments))
                    program.emit_call(
                        each.function, arguments, each.result and argument(each.result)
                    )
                elif isinstance(each, _Jump):
                    distance = addresses[each.to] - addresses[each]
                    if each.unless:
                        program.emit_if(argument(each.unless), distance)
                    else:
                        program.emit_goto(distance)
            program.emit_ret(argument(result))

    def _builtin(self, name: str, *arguments: Any) -> VmRegister:
        self._code.append(_Call(_BUILTIN + name, arguments, result := VmRegister()))
        return result

    def _slot(self) -> Slot:
        self._slots += 1
        return Slot(self._slots - 1)

    def _shape(self, shape: Sizes) -> VmRegister | Sizes:
        if all(isinstance(size, int) for size in shape):
            return tuple(shape)
        return self._builtin("make_shape", self._heap, *_coded(shape))

    @staticmethod
    def _in(memory: _Memory) -> VmRegister:
        memory.registers.append(VmRegister(memory))
        return memory.registers[-1]


def _coded(shape: Sizes) -> list[int]:
    pairs = ((_SLOT, size.number) if isinstance(size, Slot) else (_NUMBER, size) for size in shape)
    return [len(shape), *itertools.chain(*pairs)]


def _last_uses(code: Sequence[_Instruction]) -> dict[_Instruction, list[_Memory]]:
    """What a loop takes from before it is in use until the loop has ended."""
    first: dict[_Memory, int] = {}
    last: dict[_Memory, int] = {}
    labels: dict[_Label, int] = {}
    for place, each in enumerate(code):
        if isinstance(each, _Label):
            labels[each] = place
        elif isinstance(each, _Call):
            for value in (*each.arguments, each.result):
                for memory in value.memories if isinstance(value, VmRegister) else ():
                    first.setdefault(memory, place)
                    last[memory] = place
        elif (start := labels.get(each.to)) is not None:
            last |= {memory: place + 1 for memory in last if first[memory] < start < last[memory]}
    ending: dict[_Instruction, list[_Memory]] = {}
    for memory, place in last.items():
        ending.setdefault(code[place], []).append(memory)
    return ending


def _with_memory_plan(code: Sequence[_Instruction]) -> list[_Instruction]:
    """Tensors of fixed sizes take turns in a few storages. Others are freed once used."""
    sizes: dict[VmRegister, int] = {}
    free: list[VmRegister] = []
    homes: dict[_Memory, VmRegister] = {}
    ending, planned = _last_uses(code), list[_Instruction]()
    for each in code:
        memory = each.result.memory if isinstance(each, _Call) and each.result else None
        if isinstance(each, _Call) and memory and memory.is_planned:
            if each.function.endswith("alloc_storage"):
                homes[memory] = home = _take(free, sizes, memory.size)
                sizes[home] = max(sizes.get(home, 0), memory.size)
                continue
            if each.function.endswith("alloc_tensor"):
                each.arguments = [homes[memory], *each.arguments[1:]]
        planned.append(each)
        for ended in ending.get(each, ()):
            if ended.is_planned:
                free.append(homes[ended])
            else:
                planned += [_Call(_BUILTIN + "null_value", [], r) for r in ended.registers]
    byte = tvm.DataType("uint8")
    storages = (
        _Call(_BUILTIN + "alloc_storage", [_MACHINE, (size,), 0, byte, "global"], home)
        for home, size in sizes.items()
    )
    return [*storages, *planned]


def _take(free: list[VmRegister], sizes: dict[VmRegister, int], size: int) -> VmRegister:
    """The smallest free storage that is large enough, else the largest, else a new one."""
    near = [home for home in free if size / _MOST_GROWTH <= sizes[home] <= size * _MOST_GROWTH]
    if not near:
        return VmRegister()
    # Of equals, the one that was freed last is the warmest.
    home = min(reversed(near), key=lambda home: (sizes[home] < size, abs(sizes[home] - size)))
    free.remove(home)
    return home
