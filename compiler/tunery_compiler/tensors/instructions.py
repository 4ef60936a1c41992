"""What a VM function is made of, while it is being written."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tvm import tirx

from tunery_compiler.tensors.scalars import Size

BUILTIN = "vm.builtin."
MACHINE = object()  # Stands for the VM, among a call's arguments.


@dataclass(eq=False)
class Slot:
    """Where the VM keeps a size that only a run shows."""

    number: int
    is_data: bool = False  # Whether the inputs' values decide it, and not only their shapes.
    typical: int = 64  # For planning memory. This is a guess, for one that has no name.

    @functools.cached_property
    def variable(self) -> Any:
        """What kernels call it."""
        return tirx.Var(f"size{self.number}", "int64")


Sizes = Sequence[int | Slot]


class SizeKernel(Protocol):
    call: "Call"

    def capacity(self, tensors: Sequence[tuple[Size, int]], least: int) -> Slot:
        """The bytes of a storage for any of these, which are counts of elements and their sizes."""


@dataclass(frozen=True, eq=False)
class Count:
    """That of a tensor's elements, once `source` has checked it."""

    source: SizeKernel
    size: Size
    typical: int


@dataclass(eq=False)
class Memory:
    count: int | Count
    itemsize: int
    is_planned: bool = True  # Whether the code shows how long it is in use.
    registers: list["VmRegister"] = field(default_factory=list)

    @property
    def is_static(self) -> bool:
        """Whether both its size and its lifetime are known before a run."""
        return self.is_planned and isinstance(self.count, int)

    @property
    def typical_bytes(self) -> int:
        return self.itemsize * (self.count if isinstance(self.count, int) else self.count.typical)


@dataclass(eq=False)
class VmRegister:
    memory: Memory | None = None
    borrowed: list[Memory] = field(default_factory=list)  # A branch's result lies in one of them.

    @property
    def memories(self) -> list[Memory]:
        return [self.memory] if self.memory else self.borrowed


# An operand that a kernel reads element by element, and the output that could take its place.
InPlace = tuple[VmRegister, VmRegister]


@dataclass(eq=False)
class Call:
    function: str
    arguments: Sequence[Any]
    result: VmRegister | None = None
    in_place: InPlace | None = None


@dataclass(eq=False)
class Label:
    pass


@dataclass(eq=False)
class Jump:
    to: Label
    unless: VmRegister | None = None


Instruction = Call | Label | Jump
