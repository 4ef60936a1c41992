"""Every template against NumPy, over seeded shapes, knobs and vector units."""

import random
import re

import pytest

from tests.kernels import any_x86, hardware
from tests.workloads import FLOAT_TEMPLATES, workload_for
from tunery_common import tvm_runtime
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData, trial_function
from tunery_compiler.target import Target
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Dense


@pytest.mark.parametrize("seed", range(15))
@pytest.mark.parametrize("template", FLOAT_TEMPLATES, ids=lambda template: template.name)
def test_any_knobs_give_the_right_result(template, seed):
    draw = random.Random(f"{template.name}{seed}")
    workload = workload_for(template.name, draw)
    chosen = template(workload, any_x86(draw, seed))
    assert template.accepts(workload)
    candidate, data = Candidate(chosen, draw.choice(list(chosen.space()))), TrialData(workload)

    tvm_runtime.use_threads(chosen.target.threads)
    CheckedKernel(candidate, data)

    assert data.arrays.outputs[0] == pytest.approx(data.expected[0], abs=5e-4)


@pytest.mark.parametrize("template", FLOAT_TEMPLATES, ids=lambda template: template.name)
def test_every_template_builds_for_avx512(template):
    workload = workload_for(template.name, random.Random(template.name))
    chosen = template(workload, Target(hardware("x86-64-v4"), threads=2))
    function = trial_function(Candidate(chosen, chosen.settings.default(chosen.estimate)))

    assert 'target-cpu"="x86-64-v4' in compile_kernel(function, chosen.target).inspect_source("ll")


@pytest.mark.parametrize(
    ("level", "triple", "register", "count"),
    [
        ("x86-64-v3", "x86_64-linux-gnu", r"vfmadd\w+ps.*(%ymm\d+)$", 16),
        ("x86-64-v4", "x86_64-linux-gnu", r"vfmadd\w+ps.*(%zmm\d+)$", 32),
        ("generic", "aarch64-linux-gnu", r"fmla\s+(v\d+)\.4s", 32),
    ],
)
def test_the_default_tile_fills_the_targets_registers(level, triple, register, count):
    target = Target(hardware(level, triple=triple), 1)
    default = Task(Dense(rows=240, depth=256, columns=960), target, calls=1).default

    assembly = compile_kernel(trial_function(default), target).inspect_source("s")

    assert 0.6 * count <= len(set(re.findall(register, assembly, re.MULTILINE))) <= count
    assert "AllocWorkspace" not in assembly, "The sums are on the heap."
