"""Lowers the imported graph to all of the model but its templates' kernels and their weights."""

from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax, tirx
from tvm.relax.backend.cpu_generic import pipeline as cpu_passes

from tunery.arrays import Array
from tunery.errors import InputError, last_line
from tunery.manifest import KernelCall
from tunery.types import TensorSpec
from tunery_compiler.building.default_schedule import schedule_by_default
from tunery_compiler.building.relax_import import MAIN, KernelSignature, import_graph
from tunery_compiler.graph.loading import ModelGraph
from tunery_compiler.target import Target

_CALL_TIR = tvm.ir.Op.get("relax.call_tir")
_CALL_BY_NAME = tvm.ir.Op.get("relax.call_dps_packed")


@dataclass
class ModelProgram:
    """`main` takes the inputs, the kernels' packed weights, and then the constants."""

    module: Any
    kernels: dict[KernelSignature, str]
    weights: list[tuple[KernelSignature, Array]]
    constants: list[Any]
    outputs: list[TensorSpec]
    calls: list[KernelCall]


def lower_graph(model: ModelGraph, target: Target) -> ModelProgram:
    imported = import_graph(model.graph)
    llvm = tvm.target.Target(target.llvm)
    try:
        with llvm:
            module = _run(
                imported.module,
                relax.transform.ConvertToDataflow(min_size=1),
                relax.transform.DecomposeOpsForInference(),
                *cpu_passes.library_dispatch_passes(llvm),
                relax.transform.LegalizeOps(),
            )
    except Exception as error:
        message = f"Tunery cannot compile one of the model's operators: {last_line(error)}"
        raise InputError("unsupported_operator", message) from error

    sources = list(imported.sources.values())
    module[MAIN] = _mark_sources(module[MAIN], list(imported.sources))
    module[MAIN], constants = _lift_constants(module[MAIN])
    module = _run(module, relax.transform.AnnotateTIROpPattern(), relax.transform.FuseOps())
    covered = [_sources_of(call, module, sources) for call in _kernel_calls(module[MAIN], module)]
    module = _run(module, relax.transform.FuseTIR())
    calls = [
        KernelCall(kernel=_kernel_name(call), nodes=names)
        for call, names in zip(_kernel_calls(module[MAIN], module), covered, strict=True)
    ]
    module = _run(
        module,
        relax.transform.RewriteDataflowReshape(),
        relax.transform.DeadCodeElimination([MAIN]),
    )
    # A reshape has become a view, and calls no kernel.
    remaining = {_kernel_name(call) for call in _kernel_calls(module[MAIN], module)}
    for name, function in module.functions_items():
        if isinstance(function, tirx.PrimFunc):
            module[name] = schedule_by_default(function, target)
    results = module[MAIN].ret_ty.fields
    return ModelProgram(
        module=_run(
            module, *cpu_passes.dataflow_lower_passes(llvm), *cpu_passes.finalize_passes(llvm)
        ),
        kernels=imported.kernels,
        weights=imported.weights,
        constants=constants,
        outputs=[_spec(*pair) for pair in zip(model.output_names, results, strict=True)],
        calls=[call for call in calls if call.kernel in remaining],
    )


def _run(module: Any, *passes: Any) -> Any:
    for step in passes:
        module = step(module)
    return module


def _bindings(function: Any) -> list[Any]:
    return [binding for block in function.body.blocks for binding in block.bindings]


def _mark_sources(function: Any, last_variables: list[str]) -> Any:
    """Give each call its node's number as a line number: spans alone survive fusion."""
    numbers = {name: number for number, name in enumerate(last_variables)}
    file, number = tvm.ir.SourceName("model"), None
    blocks = []
    for block in reversed(function.body.blocks):
        bindings = []
        for binding in reversed(block.bindings):
            number, call = numbers.get(binding.var.name, number), binding.value
            if number is not None and isinstance(call, relax.Call):
                span = tvm.ir.Span(file, number, number, 0, 0)
                marked = relax.Call(call.op, call.args, call.attrs, call.ty_args, span, call.ty)
                if isinstance(binding, relax.VarBinding):
                    binding = relax.VarBinding(binding.var, marked)
            bindings.append(binding)
        blocks.append(type(block)(bindings[::-1]))
    return _rebuilt(function, function.params, relax.SeqExpr(blocks[::-1], function.body.body))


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
    return _rebuilt(function, parameters, body), [constant.value for constant in lifted]


def _rebuilt(function: Any, parameters: list[Any], body: Any) -> Any:
    rebuilt = relax.Function(parameters, body, function.ret_ty, function.is_pure, function.attrs)
    return relax.BlockBuilder().normalize(rebuilt)


def _kernel_calls(function: Any, module: Any) -> list[Any]:
    """In order. A call of a fused group counts as one."""
    calls = [b.value for b in _bindings(function) if isinstance(b.value, relax.Call)]
    return [
        call
        for call in calls
        if isinstance(call.op, relax.GlobalVar) or call.op in (_CALL_TIR, _CALL_BY_NAME)
    ]


def _kernel_name(call: Any) -> str:
    callee = call.args[0]
    return str(callee.name_hint if isinstance(callee, relax.GlobalVar) else callee.global_symbol)


def _sources_of(call: Any, module: Any, sources: list[list[str]]) -> list[str]:
    is_group = isinstance(call.op, relax.GlobalVar)
    members = _kernel_calls(module[call.op], module) if is_group else [call]
    names = (name for member in members if member.span for name in sources[member.span.line])
    return list(dict.fromkeys(names))


def _spec(name: str, kind: Any) -> TensorSpec:
    sizes = kind.shape.values if isinstance(kind.shape, relax.ShapeExpr) else None
    return TensorSpec(
        name=name,
        dtype=str(kind.dtype),
        shape=None
        if sizes is None
        else [size.value if isinstance(size, tirx.IntImm) else None for size in sizes],
    )
