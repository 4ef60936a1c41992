"""Compiles all of a model but its templates' kernels, which tuning has yet to choose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax

from tunery.arrays import Array
from tunery.documents import InputTensor, OpenSize, TensorSpec
from tunery.documents.manifest import RANDOM_STATE, Labels, Variant
from tunery.errors import InputError
from tunery_compiler.building.conversion import Conversion, KernelInstance, Weights
from tunery_compiler.codegen.default_schedule import schedule_by_default
from tunery_compiler.codegen.embedding import Embedded
from tunery_compiler.codegen.native import ObjectFile, compile_defaults, compile_objects, library
from tunery_compiler.frontend.loading import ModelGraph
from tunery_compiler.graph import nodes
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.target import Target
from tunery_compiler.tensors.branches import Result, usual_pattern
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.frame import DefaultKernels
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.signature import TensorType

Parameter = Weights | Array
Selection = Mapping[Workload, Candidate]  # A kernel for each of a model's workloads.

_STATE = InputTensor(name=RANDOM_STATE, dtype="int64", shape=[2])


@dataclass
class Function:
    """The VM function for one set of shapes. The variant's parameters have no names yet."""

    variant: Variant
    parameters: list[Parameter]
    defaults: Mapping[str, Array]
    is_random: bool  # Its first parameter is then the random state.


@dataclass
class KernelCache:
    """Programs for one target can share it. A kernel's name is part of its code."""

    names: dict[KernelInstance, str] = field(default_factory=dict)
    built: dict[tuple[str, str, bool], ObjectFile] = field(default_factory=dict)


@dataclass
class ModelProgram:
    bytecode: Embedded
    objects: list[ObjectFile]  # The kernels that have no template.
    kernels: dict[KernelInstance, str]
    functions: list[Function]
    target: Target
    cache: KernelCache
    labels: Labels

    def linked(
        self, selection: Selection, packed: Mapping[Weights, TensorType], checked: bool = True
    ) -> bytes:
        """A shared library with these kernels, whose weights have the `packed` types.

        A kernel that an earlier selection had is not built again.
        """
        types = {(weights.kernel, weights.position): each for weights, each in packed.items()}

        def function(kernel: KernelInstance) -> Any:
            constants = (types[kernel, n] for n in range(len(kernel.signature.constants)))
            signature = kernel.signature.with_constants(constants)
            return selection[kernel.workload].function(self.kernels[kernel], signature)

        keys = {k: (name, selection[k.workload].id, checked) for k, name in self.kernels.items()}
        missing = [kernel for kernel, key in keys.items() if key not in self.cache.built]
        built = compile_objects(list(map(function, missing)), self.target, checked)
        self.cache.built.update(zip((keys[kernel] for kernel in missing), built, strict=True))
        kernels = [self.cache.built[key] for key in keys.values()]
        return library([*self.objects, *kernels], self.target, self.bytecode)


class ProgramWriter:
    """Takes a graph for each set of shapes. They share their kernels."""

    def __init__(self, target: Target, cache: KernelCache | None = None) -> None:
        self._target, self._cache = target, cache or KernelCache()
        self._program = relax.ExecBuilder()
        self._kernels = DefaultKernels()
        self._functions: list[Function] = []
        self._labels = Labels()

    def add(self, model: ModelGraph) -> Variant:
        b, name = Builder(self._kernels, self._target), f"main{len(self._functions) or ''}"
        state = [_STATE] * model.is_random
        results = Conversion(b, self._cache.names).convert(model.graph, [*model.inputs, *state])
        b.finish(self._program, name, [result.register for result in results])
        outputs = [
            TensorSpec(name=output, dtype=result.dtype, shape=_described(value, result, model))
            for output, value, result in zip(
                model.output_names, model.graph.outputs, results, strict=True
            )
        ]
        variant = Variant(
            function=name,
            inputs=model.inputs,
            outputs=outputs,
            parameters=[],
            calls=b.calls,
            alignment=1,
        )
        _check_labels(outputs, model.labels)
        parameters = [*(np.zeros(spec.typical_shape, spec.dtype) for spec in state), *b.parameters]
        self._functions.append(Function(variant, parameters, model.defaults, model.is_random))
        self._labels = model.labels
        return variant

    def default_kernels(self) -> list[Any]:
        return [schedule_by_default(each, self._target) for each in self._kernels.functions()]

    def finish(self) -> ModelProgram:
        objects = compile_defaults(self.default_kernels(), self._target)
        bytecode = Embedded.of(self._program.get().mod)
        called = {call.kernel for each in self._functions for call in each.variant.calls}
        kernels = {kernel: name for kernel, name in self._cache.names.items() if name in called}
        return ModelProgram(
            bytecode, objects, kernels, self._functions, self._target, self._cache, self._labels
        )


def _check_labels(outputs: list[TensorSpec], labels: Labels) -> None:
    for spec in (spec for spec in outputs if spec.name in labels and spec.dtype != "int64"):
        count, columns = len(labels[spec.name]), (spec.shape or [0])[-1]
        if isinstance(columns, int) and columns != count:
            raise InputError(
                "invalid_model",
                f"The ZipMap of output {spec.name!r} has {count} labels for scores of "
                f"{spec.describe()}. Export the model again.",
            )


def _described(value: ir.Value, result: Result, model: ModelGraph) -> list[int | str | None]:
    """An output's shape. A size that is one of the inputs' has its name."""
    if not nodes.has_shape(value):
        return list(usual_pattern(result))
    names = {n.name for spec in model.inputs for n in spec.shape if isinstance(n, OpenSize)}
    pairs = zip(usual_pattern(result), map(str, nodes.shape(value)), strict=True)
    return [name if size is None and name in names else size for size, name in pairs]
