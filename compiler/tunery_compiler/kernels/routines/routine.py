"""Kernels that have one form. Unlike templates, they take any types and give several results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tunery_compiler.target import Target
from tunery_compiler.tir.program import Memory, Program


class Routine(ABC):
    name: ClassVar[str]

    def ranges(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[int, Any, str]]:
        """The inputs whose integers must be from 0 to below a bound: position, bound and name."""
        return []

    @abstractmethod
    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        """`tensors` are the inputs, and then the outputs."""
