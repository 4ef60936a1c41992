"""Compiles all of a model but its templates' kernels, which tuning has yet to choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tvm import relax

from tunery.arrays import Array
from tunery.manifest import Variant
from tunery.types import FixedTensor, TensorSpec
from tunery_compiler.building.conversion import Conversion, KernelSignature, Weights
from tunery_compiler.building.default_schedule import schedule_by_default
from tunery_compiler.building.embedding import Embedded
from tunery_compiler.building.native import Code, compile_defaults, library
from tunery_compiler.graph import nodes
from tunery_compiler.graph.loading import ModelGraph
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.kernels.workloads import Shape
from tunery_compiler.target import Target
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.flow import pattern_of
from tunery_compiler.tensors.frame import Kernels

Parameter = Weights | Array


@dataclass
class Function:
    """The VM function for one set of shapes. The variant's parameters have no names yet."""

    variant: Variant
    parameters: list[Parameter]


@dataclass
class ModelProgram:
    bytecode: Embedded
    objects: list[Code]  # The kernels that have no template.
    kernels: dict[KernelSignature, str]
    functions: list[Function]
    target: Target

    def kernel(self, signature: KernelSignature, candidate: Candidate, packed: Shape | None) -> Any:
        """The function that the program calls by name. `packed` is the shape of its weights."""
        weights = [packed] if packed else []
        shapes = [*signature.inputs, *weights, *signature.operands, signature.output]
        return candidate.function(self.kernels[signature], shapes)

    def linked(self, kernels: Sequence[Code]) -> bytes:
        """With its templates' kernels, as a shared library."""
        return library([*self.objects, *kernels], self.target, self.bytecode)


class ProgramWriter:
    """Takes a graph for each set of shapes. They share their kernels."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._program = relax.ExecBuilder()
        self._kernels = Kernels()
        self._templates: dict[KernelSignature, str] = {}
        self._functions: list[Function] = []

    def add(self, model: ModelGraph) -> Variant:
        b, name = Builder(self._kernels, self._target), f"main{len(self._functions) or ''}"
        inputs = [
            FixedTensor(name=str(v.name), dtype=nodes.dtype(v), shape=list(nodes.shape(v)))
            for v in model.graph.inputs
        ]
        results = Conversion(b, self._templates).convert(model.graph)
        b.assembler.finish(self._program, name, [result.register for result in results])
        outputs = [
            TensorSpec(name=output, dtype=result.dtype, shape=list(pattern_of(result.shape)))
            for output, result in zip(model.output_names, results, strict=True)
        ]
        variant = Variant(
            function=name, inputs=inputs, outputs=outputs, parameters=[], calls=b.calls
        )
        self._functions.append(Function(variant, b.parameters))
        return variant

    def default_kernels(self) -> list[Any]:
        return [schedule_by_default(each, self._target) for each in self._kernels.functions()]

    def finish(self) -> ModelProgram:
        objects = compile_defaults(self.default_kernels(), self._target)
        bytecode = Embedded.of(self._program.get().mod)
        return ModelProgram(bytecode, objects, self._templates, self._functions, self._target)
