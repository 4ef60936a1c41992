"""Kernels that have one form. Unlike templates, they take any types and give several results."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from tunery_compiler.kernels.program import Memory, Program
from tunery_compiler.kernels.workloads import Shape
from tunery_compiler.target import Target

Kind = tuple[Shape, str]  # A tensor's shape and type.


class Routine(ABC):
    name: ClassVar[str]

    @abstractmethod
    def emit(self, program: Program, target: Target, tensors: Sequence[Memory]) -> None:
        """`tensors` are the inputs, and then the outputs."""

    def function(self, name: str, kinds: Sequence[Kind], target: Target) -> Any:
        program = Program(threaded=target.threads > 1)
        tensors = [program.parameter(f"tensor{n}", *kind) for n, kind in enumerate(kinds)]
        self.emit(program, target, tensors)
        return program.finish(name)
