"""Compiles a single node for this machine and runs it, as an artifact would."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from tunery.arrays import Array
from tunery_common import tvm_runtime
from tunery_common.hardware import detect_hardware
from tunery_compiler.codegen.default_schedule import schedule_by_default
from tunery_compiler.codegen.embedding import Embedded
from tunery_compiler.codegen.native import compile_defaults, library
from tunery_compiler.operators.registry import convert
from tunery_compiler.target import Target
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.frame import DefaultKernels
from tunery_compiler.tensors.node_info import NodeInfo


def run_eagerly(
    node: NodeInfo, inputs: Sequence[Array | None], attributes: Mapping[str, Any]
) -> list[Array]:
    target, kernels, program = (
        Target(detect_hardware(), threads=1),
        DefaultKernels(),
        relax.ExecBuilder(),
    )
    b = Builder(kernels, target)
    with b.working_on(node):
        tensors = [None if data is None else b.constant(data) for data in inputs]
        registers = [each.register for each in convert(b, tensors, attributes)[: node.outputs]]
    b.finish(registers).write(program, "main")
    functions = [schedule_by_default(each, target) for each in kernels.functions()]
    code = library(compile_defaults(functions, target), target, Embedded.of(program.get().mod))
    machine = tvm_runtime.start_machine(tvm_runtime.open_library(code))
    results = machine["main"](*(tvm.runtime.tensor(np.asarray(p, order="C")) for p in b.parameters))
    return [np.from_dlpack(result).copy() for result in results]
