"""Runs a microkernel under each loop nest, against NumPy."""

import random
from unittest import mock

from tests.compiling import HOST
from tests.kernels import any_x86
from tests.quantised_workloads import quantised
from tests.workloads import workload_for
from tunery_common import tvm_runtime
from tunery_compiler.kernels import micro
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.catalogue import TEMPLATES
from tunery_compiler.kernels.gemm.template import GemmTemplate
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData
from tunery_compiler.workloads.dtypes import DTypes

NESTS = [template for template in TEMPLATES if issubclass(template, GemmTemplate)]


def has_narrow_weights(microkernel):
    return microkernel.sums == "float32" and "float" not in microkernel.right


def typed_for(microkernel, workload, draw=None):
    """Without an epilogue the sums are stored as they are, so integers must be exact."""
    if has_narrow_weights(microkernel):
        constants = "int8" if microkernel.right == "int8" else "bfloat16"
        rounds = None if microkernel.left == "float32" else "bfloat16"
        return workload.model_copy(update={"dtypes": DTypes(constants=constants), "rounds": rounds})
    if microkernel.right == "int8":
        return quantised(workload, draw or random.Random(0), microkernel.needs_small_weights)
    outputs = "float32" if workload.epilogue.steps else microkernel.sums
    dtypes = DTypes(inputs=microkernel.left, constants=microkernel.right, outputs=outputs)
    return workload.model_copy(update={"dtypes": dtypes})


def check_microkernel(microkernel, nest, seed):
    """Raises if it is wrong. Its instruction runs if this CPU has it, and else its twin."""
    draw = random.Random(f"{microkernel.name}{nest.name}{seed}")
    workload = typed_for(microkernel, workload_for(nest.name, draw), draw)
    target = HOST if microkernel.instruction else any_x86(draw, seed)
    with mock.patch.object(micro, "MICROKERNELS", [microkernel]):
        template = nest(workload, target)
        assert template.microkernel.name == microkernel.name
    candidate, data = Candidate(template, template.settings.sample(draw)), TrialData(workload)
    tvm_runtime.use_threads(target.threads)
    CheckedKernel(candidate, data)
