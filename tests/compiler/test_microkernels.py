"""Each microkernel, and its portable twin, under each loop nest."""

import random
from dataclasses import replace

import pytest

from tests.compiling import HOST
from tests.devices import preset
from tests.kernels import hardware
from tests.microkernels import NESTS, check_microkernel, has_narrow_weights, typed_for
from tests.tuning import SMALL
from tests.workloads import workload_for
from tunery_compiler.kernels import micro
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.catalogue import templates_for
from tunery_compiler.kernels.micro import MICROKERNELS, microkernel_for
from tunery_compiler.kernels.micro.integers import PORTABLE
from tunery_compiler.kernels.micro.microkernel import Microkernel
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData
from tunery_compiler.target import Target

# This shows that the loops assume nothing of float32: not its size, nor one product in a step.
PAIRS = Microkernel("pairs", left="float16", right="float16", sums="float32", depth_step=2, lanes=4)
DOUBLES = Microkernel("doubles", left="float64", right="float64", sums="float64")

CASES = [
    pytest.param(each, nest, id=f"{each.name}{'-native' * bool(each.instruction)}-{nest.name}")
    for listed in (*MICROKERNELS, PAIRS)
    for each in dict.fromkeys([listed, listed.portable])
    for nest in NESTS
    if nest.name != "matmul" or not (each.needs_small_weights or has_narrow_weights(each))
    if each.instruction is None or each.runs_on(HOST)  # `test_integer_targets` emulates others.
]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("microkernel", "nest"), CASES)
def test_it_is_right(microkernel, nest, seed):
    check_microkernel(microkernel, nest, seed)


def test_an_instruction_that_is_off_by_one_is_caught():
    pairs = replace(PORTABLE, instruction=lambda _, __, sums: sums + 1)
    with pytest.raises(CallFailed, match="output is off"):
        check_microkernel(pairs, NESTS[0], seed=0)


def test_a_target_gets_the_first_that_it_can_run_or_else_a_twin(monkeypatch):
    newer, older = (
        replace(DOUBLES, name=flag, instruction=print, features=(flag,)) for flag in ("new", "old")
    )
    workload = typed_for(DOUBLES, SMALL.workload)
    assert microkernel_for(workload, HOST) is None and not templates_for(workload, HOST)
    monkeypatch.setattr(micro, "MICROKERNELS", [*MICROKERNELS, newer, older])

    def on(*features):
        return microkernel_for(workload, Target(hardware("x86-64-v3", features=features), 1))

    assert [on("old", "new"), on("old"), on()] == [newer, older, newer.portable]
    assert microkernel_for(workload, preset("cuda-sm90")).instruction is None


def test_a_new_type_reaches_only_the_templates_that_can_compute_it(monkeypatch):
    monkeypatch.setattr(micro, "MICROKERNELS", [*MICROKERNELS, DOUBLES])
    conv = workload_for("winograd_conv", random.Random(0))
    assert [t.name for t in templates_for(conv, HOST)] == ["direct_conv", "winograd_conv"]
    assert [t.name for t in templates_for(typed_for(DOUBLES, conv), HOST)] == ["direct_conv"]

    template = AutoScheduleTemplate(typed_for(DOUBLES, conv), HOST)
    candidate = Candidate(template, template.knobs_of(template.sketches()[0]))
    CheckedKernel(candidate, TrialData(template.workload))
