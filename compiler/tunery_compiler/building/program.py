"""Compiles all of a model but its templates' kernels, which tuning has yet to choose."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from tvm import relax

from tunery.arrays import Array
from tunery.documents import InputTensor, OpenSize, TensorSpec
from tunery.documents.manifest import RANDOM_STATE, KernelCall, Labels, Variant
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
from tunery_compiler.tensors.bytecode import Assembler
from tunery_compiler.tensors.frame import DefaultKernels
from tunery_compiler.workloads import Chain, Workload
from tunery_compiler.workloads.signature import TensorType

Parameter = Weights | Array
Selection = Mapping[Workload, Candidate]  # A kernel for each of a model's workloads.

_STATE = InputTensor(name=RANDOM_STATE, dtype="int64", shape=[2])


@dataclass
class Function:
    """The VM function for one set of shapes. The variant's parameters have no names yet."""

    variant: Variant  # With the calls of both a chain and its layers.
    code: Assembler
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
    objects: list[ObjectFile]  # The kernels that have no template.
    kernels: dict[KernelInstance, str]
    functions: list[Function]
    target: Target
    cache: KernelCache
    labels: Labels
    _bytecodes: dict[tuple[frozenset[str], ...], Embedded] = field(default_factory=dict)

    def called(self, selection: Selection) -> dict[KernelInstance, str]:
        return {each: name for each, name in self.kernels.items() if each.is_called(selection)}

    def calls(self, selection: Selection, function: int = 0) -> list[KernelCall]:
        idle = self._idle(selection)
        return [call for call in self.functions[function].variant.calls if call.kernel not in idle]

    def counts(self, selection: Selection) -> Counter[Workload]:
        """How often a run computes each workload. A chain counts also if its layers do the work."""
        calls = Counter(call.kernel for each in self.functions for call in each.variant.calls)
        found = Counter[Workload]()
        for kernel, name in self.kernels.items():
            if isinstance(kernel.workload, Chain) or kernel.is_called(selection):
                found[kernel.workload] += calls[name]
        return found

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

        called = self.called(selection)
        keys = {k: (name, selection[k.workload].id, checked) for k, name in called.items()}
        missing = [kernel for kernel, key in keys.items() if key not in self.cache.built]
        built = compile_objects(list(map(function, missing)), self.target, checked)
        self.cache.built.update(zip((keys[kernel] for kernel in missing), built, strict=True))
        kernels = [self.cache.built[key] for key in keys.values()]
        return library([*self.objects, *kernels], self.target, self._bytecode(selection))

    def _idle(self, selection: Selection) -> frozenset[str]:
        return frozenset(self.kernels.values()) - frozenset(self.called(selection).values())

    def _bytecode(self, selection: Selection) -> Embedded:
        called = self.called(selection).items()
        in_place = frozenset(
            name for each, name in called if selection[each.workload].works_in_place
        )
        if (key := (self._idle(selection), in_place)) not in self._bytecodes:
            program = relax.ExecBuilder()
            for function in self.functions:
                function.code.write(program, function.variant.function, *key)
            self._bytecodes[key] = Embedded.of(program.get().mod)
        return self._bytecodes[key]


class ProgramWriter:
    """Takes a graph for each set of shapes. They share their kernels."""

    def __init__(self, target: Target, cache: KernelCache | None = None) -> None:
        self._target, self._cache = target, cache or KernelCache()
        self._kernels = DefaultKernels()
        self._functions: list[Function] = []
        self._labels = Labels()

    def add(self, model: ModelGraph) -> Variant:
        b, name = Builder(self._kernels, self._target), f"main{len(self._functions) or ''}"
        state = [_STATE] * model.is_random
        results = Conversion(b, self._cache.names).convert(model.graph, [*model.inputs, *state])
        code = b.finish([result.register for result in results])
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
        self._functions.append(Function(variant, code, parameters, model.defaults, model.is_random))
        self._labels = model.labels
        return variant

    def default_kernels(self) -> list[Any]:
        return [schedule_by_default(each, self._target) for each in self._kernels.functions()]

    def finish(self) -> ModelProgram:
        objects = compile_defaults(self.default_kernels(), self._target)
        called = {call.kernel for each in self._functions for call in each.variant.calls}
        kernels = {kernel: name for kernel, name in self._cache.names.items() if name in called}
        return ModelProgram(
            objects, kernels, self._functions, self._target, self._cache, self._labels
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
