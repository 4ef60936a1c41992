"""Lets a function's tensors take turns in a few storages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import tvm

from tunery_compiler.tensors.instructions import (
    BUILTIN,
    MACHINE,
    Call,
    Count,
    Instruction,
    Label,
    Memory,
    SizeKernel,
    VmRegister,
)

_MOST_GROWTH = 16  # Memory is not reused for a tensor so many times larger or smaller.


@dataclass(eq=False)
class _Storage:
    """Its tensors have fixed sizes, or sizes that one kernel computes."""

    source: SizeKernel | None
    register: VmRegister = field(default_factory=VmRegister)
    members: list[Memory] = field(default_factory=list)
    size: int = 0  # The largest member's, at typical sizes.

    def allocation(self) -> Call:
        parts = [(m.count.size, m.itemsize) for m in self.members if isinstance(m.count, Count)]
        size = self.source.capacity(parts) if self.source else self.size
        arguments = [MACHINE, (size,), 0, tvm.DataType("uint8"), "global"]
        return Call(BUILTIN + "alloc_storage", arguments, self.register)


def with_memory_plan(code: Sequence[Instruction]) -> list[Instruction]:
    ending = _last_uses(code)
    homes = _homes(code, ending)
    storages = list(dict.fromkeys(homes.values()))
    waiting = {storage: set(storage.members) for storage in storages}
    # Those of fixed sizes last for the whole run. The others go back to the VM's pool once used.
    lasting = {s: s.allocation() for s in storages if s.members[0].is_planned and not s.source}
    planned, allocated = list[Instruction](lasting.values()), set[_Storage]()
    for each in code:
        if isinstance(each, Call) and (memory := _allocated_by(each)):
            home = homes[memory]
            if home not in lasting and home not in allocated:
                allocated.add(home)
                planned.append(home.allocation())
            each.arguments = [home.register, *each.arguments[1:]]
        planned.append(each)
        for ended in ending.get(each, ()) if each is not code[-1] else ():
            waiting[home := homes[ended]].remove(ended)
            if home not in lasting and not waiting[home]:
                held = (register for member in home.members for register in member.registers)
                planned += [Call(BUILTIN + "null_value", [], r) for r in (home.register, *held)]
    return planned


def _allocated_by(each: Instruction) -> Memory | None:
    if isinstance(each, Call) and each.result and each.function.endswith("alloc_tensor"):
        return each.result.memory
    return None


def _homes(
    code: Sequence[Instruction], ending: Mapping[Instruction, list[Memory]]
) -> dict[Memory, _Storage]:
    homes, free, doubtful = dict[Memory, _Storage](), list[_Storage](), set[_Storage]()
    for each in code:
        if isinstance(each, Label):  # A run may come here without having allocated them.
            doubtful = {storage for storage in homes.values() if storage.source}
        if memory := _allocated_by(each):
            free = [storage for storage in free if storage not in doubtful]
            homes[memory] = home = _take(free if memory.is_planned else [], memory)
            home.members.append(memory)
            home.size = max(home.size, memory.typical_bytes)
        free += [homes[ended] for ended in ending.get(each, ()) if ended.is_planned]
    return homes


def _take(free: list[_Storage], memory: Memory) -> _Storage:
    """The smallest free storage that is large enough, else the largest, else a new one."""
    size, source = (
        memory.typical_bytes,
        memory.count.source if isinstance(memory.count, Count) else None,
    )
    alike = (each for each in free if each.source is source)
    near = [each for each in alike if size / _MOST_GROWTH <= each.size <= size * _MOST_GROWTH]
    if not near:
        return _Storage(source)
    # Of equals, the one that was freed last is the warmest.
    home = min(reversed(near), key=lambda home: (home.size < size, abs(home.size - size)))
    free.remove(home)
    return home


def _last_uses(code: Sequence[Instruction]) -> dict[Instruction, list[Memory]]:
    """What a loop takes from before it is in use until the loop has ended."""
    first: dict[Memory, int] = {}
    last: dict[Memory, int] = {}
    labels: dict[Label, int] = {}
    for place, each in enumerate(code):
        if isinstance(each, Label):
            labels[each] = place
        elif isinstance(each, Call):
            for value in (*each.arguments, each.result):
                for memory in value.memories if isinstance(value, VmRegister) else ():
                    first.setdefault(memory, place)
                    last[memory] = place
        elif (start := labels.get(each.to)) is not None:
            last |= {memory: place + 1 for memory in last if first[memory] < start < last[memory]}
    ending: dict[Instruction, list[Memory]] = {}
    for memory, place in last.items():
        ending.setdefault(code[place], []).append(memory)
    return ending
