"""Writes one function of a Relax VM program."""

import contextlib
import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import tvm
import tvm_ffi

from tunery_compiler.tensors.instructions import (
    BUILTIN,
    MACHINE,
    Call,
    Count,
    InPlace,
    Instruction,
    Jump,
    Label,
    Memory,
    Sizes,
    Slot,
    VmRegister,
)
from tunery_compiler.tensors.memory_plan import with_memory_plan, without_unused_tensors

_NUMBER, _SLOT = 0, 1  # What a size is, in the VM's codes. When matching, a slot is written.
_CPU = 1  # As a kind of device.


class Assembler:
    def __init__(self) -> None:
        self._parameters: list[VmRegister] = []
        self._code: list[Instruction] = []
        self._heap, self._result, self._slots = VmRegister(), VmRegister(), 0
        self._loops: list[tuple[Label, Label]] = []

    def parameter(self) -> VmRegister:
        self._parameters.append(VmRegister())
        return self._parameters[-1]

    def call(
        self,
        kernel: str,
        arguments: Sequence[VmRegister | Slot | int],
        in_place: InPlace | None = None,
    ) -> None:
        self._code.append(Call(kernel, arguments, in_place=in_place))

    def call_on_sizes(self) -> Call:
        """Of a kernel that reads and writes the slots. Its name is filled in later."""
        self._code.append(call := Call("", [self._heap]))
        return call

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
            Call("runtime.TVMTensorCopyFromTo", [copies[each], each]) for each in written
        ]
        self._code += [Call(BUILTIN + "null_value", [], copy) for copy in copies.values()]

    def allocate(self, shape: Sizes, dtype: str, count: int | Count) -> VmRegister:
        """`count` is that of its elements. The memory plan gives it a storage."""
        kind = tvm.DataType(dtype)
        result = self._in(Memory(count or 1, kind.itemsize))
        self._code.append(Call(BUILTIN + "alloc_tensor", [None, 0, tuple(shape), kind], result))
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
        self._code.append(Call(BUILTIN + "reshape", [tensor, tuple(shape)], result))
        return result

    def assign(self, variable: VmRegister, tensor: VmRegister, before_loop: bool = False) -> None:
        for memory in tensor.memories:  # No plan can say how long a loop's variable keeps it.
            memory.is_planned = False
        place = self._code.index(self._loops[-1][0]) if before_loop else len(self._code)
        self._code.insert(place, Call(BUILTIN + "copy", [tensor], variable))

    def lend(self, result: VmRegister, tensor: VmRegister) -> None:
        """Makes `tensor` a branch's `result`. Its memory is kept for as long as that is used."""
        result.borrowed = list(dict.fromkeys([*result.borrowed, *tensor.memories]))
        self._code.append(Call(BUILTIN + "copy", [tensor], result))

    def sizes_of(self, tensor: VmRegister, shape: Sequence[int | None]) -> Sizes:
        """The tensor's shape, with a new slot for each size that is given as None."""
        sizes = [self.slot() if size is None else size for size in shape]
        if None in shape:
            arguments = [tensor, self._heap, *_coded(sizes), "a tensor's sizes"]
            self._code.append(Call(BUILTIN + "match_shape", arguments))
        return sizes

    def numbers_in(self, tensor: VmRegister, count: int) -> Sizes:
        return self.sizes_of(self._builtin("tensor_to_shape", tensor), [None] * count)

    @contextlib.contextmanager
    def when(self, condition: VmRegister) -> Iterator[None]:
        end = Label()
        self._code.append(Jump(end, unless=self._builtin("read_if_cond", condition)))
        yield
        self._builtin("null_value")  # The VM refuses to skip nothing.
        self._code.append(end)

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        start, loops = Label(), len(self._loops)
        self._code.append(start)
        try:
            yield
        except Exception:
            del self._code[self._code.index(start) :], self._loops[loops:]
            raise

    @contextlib.contextmanager
    def loop(self) -> Iterator[None]:
        """It goes round until `leave_unless` ends it."""
        start, end = Label(), Label()
        self._loops.append((start, end))
        self._code.append(start)
        yield
        self._code += [Jump(start), end]
        self._loops.pop()

    def leave_unless(self, condition: VmRegister) -> None:
        self._code.append(Jump(self._loops[-1][1], self._builtin("read_if_cond", condition)))

    def end(self, results: Sequence[VmRegister]) -> None:
        self._code.append(Call(BUILTIN + "make_tuple", results, self._result))
        self._code = with_memory_plan(self._code, static=False)

    def write(
        self, program: Any, name: str, without: Container[str] = (), in_place: Container[str] = ()
    ) -> None:
        """Add the function, which has ended, to a `relax.ExecBuilder`.

        It does not call the kernels that it is `without`. Those that work `in_place` may do so.
        """
        kept = [
            replace(each, in_place=None)
            if isinstance(each, Call) and each.function not in in_place
            else each
            for each in self._code
            if not (isinstance(each, Call) and each.function in without)
        ]
        planned = with_memory_plan(without_unused_tensors(kept), static=True)
        code = list(self._reading_slots(planned))
        if self._slots:
            code.insert(0, Call(BUILTIN + "alloc_shape_heap", [MACHINE, self._slots], self._heap))
        numbers = {register: number for number, register in enumerate(self._parameters)}

        def argument(value: Any) -> int:
            if isinstance(value, VmRegister):
                return program.r(numbers.setdefault(value, len(numbers)))
            if value is MACHINE:
                return program.vm_state()
            if isinstance(value, int):
                return program.imm(value)
            is_shape = isinstance(value, tuple)
            return program.convert_constant(tvm_ffi.Shape(value) if is_shape else value)

        counts = itertools.accumulate((not isinstance(each, Label) for each in code), initial=0)
        addresses = dict(zip(code, counts, strict=False))
        with program.function(name, len(self._parameters)):
            for each in code:
                if isinstance(each, Call):
                    arguments = list(map(argument, each.arguments))
                    program.emit_call(
                        each.function, arguments, each.result and argument(each.result)
                    )
                elif isinstance(each, Jump):
                    distance = addresses[each.to] - addresses[each]
                    if each.unless:
                        program.emit_if(argument(each.unless), distance)
                    else:
                        program.emit_goto(distance)
            program.emit_ret(argument(self._result))

    def _builtin(self, name: str, *arguments: Any) -> VmRegister:
        self._code.append(Call(BUILTIN + name, arguments, result := VmRegister()))
        return result

    def slot(self) -> Slot:
        self._slots += 1
        return Slot(self._slots - 1)

    def _reading_slots(self, code: Iterable[Instruction]) -> Iterator[Instruction]:
        """The code, with each open size and shape read into a register before its first use."""
        held: dict[Slot | tuple[int | Slot, ...], VmRegister] = {}
        for each in code:
            if isinstance(each, Label):  # A run may come here without having read them.
                held.clear()
            elif isinstance(each, Call):
                for value in filter(_is_open, each.arguments):
                    if value not in held:
                        held[value] = VmRegister()
                        yield self._read(value, held[value])
                each = replace(
                    each, arguments=[held[v] if _is_open(v) else v for v in each.arguments]
                )
            yield each

    def _read(self, value: Slot | Sizes, result: VmRegister) -> Call:
        if isinstance(value, Slot):
            return Call(BUILTIN + "make_prim_value", [self._heap, _SLOT, value.number], result)
        return Call(BUILTIN + "make_shape", [self._heap, *_coded(value)], result)

    @staticmethod
    def _in(memory: Memory) -> VmRegister:
        memory.registers.append(VmRegister(memory))
        return memory.registers[-1]


def _is_open(value: object) -> bool:
    return any(isinstance(each, Slot) for each in (value if isinstance(value, tuple) else [value]))


def _coded(shape: Sizes) -> list[int]:
    pairs = ((_SLOT, size.number) if isinstance(size, Slot) else (_NUMBER, size) for size in shape)
    return [len(shape), *itertools.chain(*pairs)]
