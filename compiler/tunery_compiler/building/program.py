"""Lowers the imported graph to all of the model but its templates' kernels and their weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.backend.cpu_generic import pipeline as cpu_passes

from tunery.arrays import Array
from tunery.errors import InputError, last_line
from tunery.manifest import KernelCall
from tunery.types import TensorSpec
from tunery_compiler.building.default_schedule import schedule_by_default
from tunery_compiler.building.native import compile_objects, compile_program, export_library
from tunery_compiler.building.provenance import covered_nodes, kernel_names, mark_sources
from tunery_compiler.building.relax_import import (
    MAIN,
    Imported,
    KernelSignature,
    import_graph,
    rebuilt,
)
from tunery_compiler.graph.loading import ModelGraph
from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.kernels.workloads import Shape
from tunery_compiler.target import Target


@dataclass
class ModelProgram:
    """`main` takes the inputs, the kernels' packed weights, and then the constants."""

    executable: Any
    routines: list[bytes]  # As object files.
    kernels: dict[KernelSignature, str]
    weights: list[tuple[KernelSignature, Array]]
    constants: list[Any]
    outputs: list[TensorSpec]
    calls: list[KernelCall]
    target: Target

    def kernel(self, signature: KernelSignature, candidate: Candidate, packed: Shape | None) -> Any:
        """The function that `main` calls by name. `packed` is the shape of its weights."""
        weights = [packed] if packed else []
        shapes = [*signature.inputs, *weights, *signature.operands, signature.output]
        return candidate.function(self.kernels[signature], shapes)

    def export(self, kernels: Sequence[bytes], path: Path) -> None:
        """Link it with the object files of its templates' kernels."""
        export_library(self.executable, [*self.routines, *kernels], path)


def lower_graph(model: ModelGraph, target: Target) -> ModelProgram:
    imported = import_graph(model.graph)
    llvm = tvm.target.Target(target.llvm)
    try:
        module, constants = _legalised(imported, llvm)
        module, calls = _fused(module, list(imported.sources.values()), target)
        results = module[MAIN].ret_ty.fields
        passes = [*cpu_passes.dataflow_lower_passes(llvm), *cpu_passes.finalize_passes(llvm)]
        executable = compile_program(_run(module, *passes), target)
    except (RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            "unsupported_operator",
            f"Tunery cannot compile a form of operator in this model: {last_line(error)}. "
            "The usual cause is a shape that depends on data: export with fixed shapes.",
        ) from error
    outputs = [_spec(*pair) for pair in zip(model.output_names, results, strict=True)]
    functions = [r.function(name, kinds, target) for (r, kinds), name in imported.routines.items()]
    routines = compile_objects(functions, target)
    return ModelProgram(
        executable, routines, imported.kernels, imported.weights, constants, outputs, calls, target
    )


def _legalised(imported: Imported, llvm: Any) -> tuple[Any, list[Any]]:
    with llvm:
        module = _run(
            imported.module,
            relax.transform.ConvertToDataflow(min_size=1),
            relax.transform.DecomposeOpsForInference(),
            *cpu_passes.library_dispatch_passes(llvm),
            relax.transform.LegalizeOps(),
        )
    module[MAIN], constants = _lift_constants(mark_sources(module[MAIN], list(imported.sources)))
    return module, constants


def _fused(module: Any, sources: list[list[str]], target: Target) -> tuple[Any, list[KernelCall]]:
    grouped = _run(module, relax.transform.AnnotateTIROpPattern(), relax.transform.FuseOps())
    fused = relax.transform.FuseTIR()(grouped)
    as_views = relax.transform.RewriteDataflowReshape(), relax.transform.DeadCodeElimination([MAIN])
    module = _run(fused, *as_views).clone()
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[name] = schedule_by_default(function, target)
    module = _run(module, *as_views)  # Inlining may have made one reshape of several.
    remaining = set(kernel_names(module))  # A reshape has become a view, and calls no kernel.
    calls = zip(kernel_names(fused), covered_nodes(grouped, sources), strict=True)
    return module, [KernelCall(kernel=k, nodes=names) for k, names in calls if k in remaining]


def _run(module: Any, *passes: Any) -> Any:
    for step in passes:
        module = step(module)
    return module


def _lift_constants(function: Any) -> tuple[Any, list[Any]]:
    """Make parameters of the constant tensors, so that the library holds no weights."""
    lifted: dict[Any, Any] = {}

    @relax.expr_functor.mutator
    class Lifter(relax.PyExprMutator):
        def visit_generic_const_(self, constant: Any) -> Any:
            if not isinstance(constant.ty, relax.TensorType) or constant.ty.ndim == 0:
                return constant
            if constant not in lifted:
                lifted[constant] = relax.Var(f"constant{len(lifted)}", constant.ty)
            return lifted[constant]

    body = Lifter().visit_expr(function).body
    parameters = [*function.params, *lifted.values()]
    return rebuilt(function, parameters, body), [constant.value for constant in lifted]


def _spec(name: str, kind: Any) -> TensorSpec:
    sizes = kind.shape.values if isinstance(kind.shape, relax.ShapeExpr) else None
    return TensorSpec(
        name=name,
        dtype=str(kind.dtype),
        shape=None
        if sizes is None
        else [size.value if isinstance(size, tirx.IntImm) else None for size in sizes],
    )
