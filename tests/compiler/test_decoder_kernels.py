"""The templates for decoders against NumPy, over seeded shapes, knobs and instructions."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests.compiler.test_open_templates import arrays_for, check
from tests.compiling import HOST
from tests.devices import preset
from tests.guards import outputs_within_guards
from tests.kernels import any_x86
from tests.non_finite import planted
from tests.open_workloads import open_workload_for, some_sizes, symbol
from tests.workloads import workload_for
from tunery_common import tvm_runtime
from tunery_compiler.codegen.native import compile_kernel
from tunery_compiler.kernels import micro
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.catalogue import templates_for
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData, trial_function
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import BlockDense
from tunery_compiler.workloads.samples import Sample, sized

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

IN_BYTES = BlockDense(
    rows=symbol("rows", 32),
    depth=256,
    columns=192,
    bits=4,
    block=32,
    scales="float32",
    zeros=None,
    rounds="blocks",
)


def any_candidate(work, draw, seed):
    (template,) = templates_for(work, any_x86(draw, seed))
    return Candidate(template, template.settings.sample(draw))


@pytest.mark.parametrize("seed", range(9))
def test_a_step_is_right_and_spreads_nan_as_numpy_does(seed, tmp_path):
    draw, generator = random.Random(f"step{seed}"), np.random.default_rng(seed)
    work = workload_for("attention_step", draw)
    clean = arrays_for(work, generator)
    calls = [(clean, [])]
    for spoiled in range(len(clean.inputs)):
        inputs = (planted(a, generator, 2 * (n == spoiled)) for n, a in enumerate(clean.inputs))
        calls.append((replace(clean, inputs=tuple(inputs)), []))

    check(any_candidate(work, draw, seed), calls, tmp_path)


@pytest.mark.parametrize("seed", range(3))
def test_rotary_embedding_is_right_at_all_sizes(seed, tmp_path):
    draw, generator = random.Random(f"rotary{seed}"), np.random.default_rng(seed)
    work = open_workload_for("rotary", draw)
    calls = [(arrays_for(sized(work, sizes), generator), sizes) for sizes in some_sizes(work, draw)]

    check(any_candidate(work, draw, seed), calls, tmp_path)


@pytest.mark.parametrize("seed", range(9))
def test_weights_in_blocks_are_right_at_fixed_sizes(seed):
    draw = random.Random(f"blocks{seed}")
    candidate = any_candidate(work := workload_for("block_dense", draw), draw, seed)
    data = TrialData(work)

    tvm_runtime.use_threads(candidate.template.target.threads)
    CheckedKernel(candidate, data)

    assert data.arrays.outputs[0] == pytest.approx(data.expected[0], abs=2e-3)


@pytest.mark.parametrize(
    "microkernel",
    [
        each
        for each in micro.MICROKERNELS
        if each.sums == "int32"
        and each.rows == 1
        and (each.left == "int16") == (each.right == "int16")
    ],
    ids=lambda each: each.name,
)
def test_every_instruction_multiplies_blocks_and_stays_within_its_tensors(microkernel, tmp_path):
    draw = random.Random(microkernel.name)
    changes = {
        "bits": 4
        if microkernel.needs_small_weights
        else 8
        if "dp" in microkernel.name
        else draw.choice([4, 8]),
        "zeros": draw.choice([None, "uint8"]),
        "rounds": "blocks",
    }
    work = open_workload_for("block_dense", draw).model_copy(update=changes)
    runnable = microkernel if microkernel.runs_on(HOST) else microkernel.portable
    with mock.patch.object(micro, "MICROKERNELS", [runnable]):
        (template,) = templates_for(work, HOST)
        assert template.microkernel is runnable
    candidate = Candidate(template, template.settings.nearest({"vectors": 2, "rows": 2}))
    cases = [TrialData(work, Sample((rows,), 1)) for rows in (1, 7, 100)]

    calls = [(case.arrays, case.sample.sizes) for case in cases]
    for case, both in zip(cases, outputs_within_guards(candidate, calls, tmp_path), strict=True):
        for output in both:
            assert output == pytest.approx(case.expected[0], abs=2e-3)


def test_the_largest_products_overflow_nothing_and_a_nan_spoils_only_its_row(tmp_path):
    work = IN_BYTES.model_copy(update={"rows": 3, "block": 128, "columns": 5})
    steps, scales = np.full((5, 2, 64), 255, np.uint8), np.ones((5, 2))
    rows = np.float32([[1], [-1], [1]]).repeat(256, axis=1)
    rows[2, 200] = np.nan
    weights = work.constant_of(steps, scales, None)
    arrays = replace(TrialData(work).arrays, inputs=(rows,), constants=(weights,))
    in_words = [each for each in micro.MICROKERNELS if each.in_words and each.runs_on(HOST)]
    with mock.patch.object(micro, "MICROKERNELS", [*in_words, *micro.MICROKERNELS]):
        candidate = Task(work, HOST, calls=1).default

    ((output, _),) = outputs_within_guards(candidate, [(arrays, [])], tmp_path)

    np.testing.assert_allclose(output, np.float32([[1792], [-1792], [np.nan]]).repeat(5, 1), 1e-6)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("x86-64-v3", "vpmaddubsw"), ("x86-64-v4-vnni", "vpdpbusd"), ("graviton3", "sdot")],
)
def test_a_preset_multiplies_4_bits_with_its_instruction(name, instruction):
    task = Task(IN_BYTES.model_copy(update={"rows": 1}), preset(name), calls=1)
    assert instruction in compile_kernel(trial_function(task.default), task.target).inspect_source(
        "asm"
    )
