"""Lets a function's tensors take turns in a few storages."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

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
    Slot,
    VmRegister,
)

_MOST_GROWTH = 16  # Memory is not reused for a tensor so many times larger or smaller.
# A storage of open size has room for so many times its typical size. Pages that are never written
# cost nothing, and a call at a new size finds those of earlier calls.
_HEADROOM, _MOST_HEADROOM = 64, 2**27
_PAGE = 4096


@dataclass(eq=False)
class _Storage:
    """Its tensors have fixed sizes, or sizes that one kernel computes."""

    source: SizeKernel | None
    register: VmRegister = field(default_factory=VmRegister)
    members: list[Memory] = field(default_factory=list)
    size: int = 0  # The largest member's, at typical sizes.

    def allocation(self, number: int = 0) -> Call:
        size: int | Slot = self.size
        if self.source:
            parts = [(m.count.size, m.itemsize) for m in self.members if isinstance(m.count, Count)]
            room = min(_HEADROOM * self.size, _MOST_HEADROOM) if self.members[0].is_planned else 0
            # The VM finds free buffers by size alone. This way each storage gets its own back.
            size = self.source.capacity(parts, least=(room // _PAGE + 1 + number) * _PAGE)
        arguments = [MACHINE, (size,), 0, tvm.DataType("uint8"), "global"]
        return Call(BUILTIN + "alloc_storage", arguments, self.register)


def with_memory_plan(code: Sequence[Instruction], static: bool) -> list[Instruction]:
    """For the memories that are `static`, or else for the others. They share no storage.

    A storage is allocated once its size is known. Unplanned ones go back to the VM once used.
    """
    ending = _last_uses(code, static)
    homes, after = _homes(code, ending), defaultdict[Instruction | None, list[Instruction]](list)
    for number, home in enumerate(dict.fromkeys(homes.values())):
        if home.members[0].is_planned:
            after[home.source.call if home.source else None].append(home.allocation(number))
    planned = after[None]
    for each in code:
        if isinstance(each, Call) and (memory := _allocated_by(each)) and memory in homes:
            planned += [] if memory.is_planned else [homes[memory].allocation()]
            planned.append(replace(each, arguments=[homes[memory].register, *each.arguments[1:]]))
        else:
            planned += [each, *after.get(each, ())]
        for ended in ending.get(each, ()):
            held = [] if ended.is_planned else [homes[ended].register, *ended.registers]
            planned += [Call(BUILTIN + "null_value", [], register) for register in held]
    return planned


def without_unused_tensors(code: Sequence[Instruction]) -> list[Instruction]:
    """Those between the layers of a fused chain."""
    calls = (each for each in code if isinstance(each, Call))
    used = {memory for call in calls for memory in _memories(call.arguments)}
    return [each for each in code if not (m := _allocated_by(each)) or m in used or not m.is_static]


def _memories(values: Iterable[object]) -> list[Memory]:
    return [memory for each in values if isinstance(each, VmRegister) for memory in each.memories]


def _allocated_by(each: Instruction) -> Memory | None:
    if isinstance(each, Call) and each.result and each.function.endswith("alloc_tensor"):
        return each.result.memory
    return None


def _homes(
    code: Sequence[Instruction], ending: Mapping[Instruction, list[Memory]]
) -> dict[Memory, _Storage]:
    homes, free = dict[Memory, _Storage](), list[_Storage]()
    wanted, heirs = set(itertools.chain(*ending.values())), _heirs(ending)
    replaced = set(heirs.values())
    for each in code:
        if (memory := _allocated_by(each)) and memory in wanted:
            if memory in heirs:
                home = homes[heirs[memory]]
            else:
                home = _take(free if memory.is_planned else [], memory)
            homes[memory] = home
            home.members.append(memory)
            home.size = max(home.size, memory.typical_bytes)
        free += [homes[m] for m in ending.get(each, ()) if m.is_planned and m not in replaced]
    return homes


def _heirs(ending: Mapping[Instruction, list[Memory]]) -> dict[Memory, Memory]:
    """Each output that overwrites a residual in its last use, whose lines it has just fetched."""
    found: dict[Memory, Memory] = {}
    for call, ended in ending.items():
        if isinstance(call, Call) and call.in_place:
            old, new = (register.memory for register in call.in_place)
            if old and new and old in ended and old.is_static and new.is_static:
                is_read_once = _memories(call.arguments).count(old) == 1
                found |= {new: old} if is_read_once and old.itemsize == new.itemsize else {}
    return found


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


def _last_uses(code: Sequence[Instruction], static: bool) -> dict[Instruction, list[Memory]]:
    """What a loop takes from before it is in use until the loop has ended."""
    first: dict[Memory, int] = {}
    last: dict[Memory, int] = {}
    labels: dict[Label, int] = {}
    for place, each in enumerate(code):
        if isinstance(each, Label):
            labels[each] = place
        elif isinstance(each, Call):
            for memory in _memories((*each.arguments, each.result)):
                if memory.is_static == static:
                    first.setdefault(memory, place)
                    last[memory] = place
        elif (start := labels.get(each.to)) is not None:
            last |= {memory: place + 1 for memory in last if first[memory] < start < last[memory]}
    ending: dict[Instruction, list[Memory]] = {}
    for memory, place in last.items():
        ending.setdefault(code[place], []).append(memory)
    return ending
