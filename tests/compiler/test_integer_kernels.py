"""The kernels of quantised models: exact, at any size, and with the most extreme values."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from tests.compiling import HOST
from tests.guards import outputs_within_guards
from tests.kernels import any_x86
from tests.open_workloads import open_workload_for, some_sizes
from tests.quantised_workloads import ADD_BYTES, REQUANTISE, quantised
from tests.workloads import DECODER_TEMPLATES, FIXED_TEMPLATES, FLOAT_TEMPLATES, workload_for
from tunery_common import tvm_runtime
from tunery_compiler.kernels import micro
from tunery_compiler.kernels.candidates import Candidate, Candidates
from tunery_compiler.kernels.catalogue import TEMPLATES, templates_for
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.kernels.cpu.winograd.integers import IntegerWinogradTemplate
from tunery_compiler.kernels.micro import MICROKERNELS, x86
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData
from tunery_compiler.workloads import Axis, Conv, Dense
from tunery_compiler.workloads.dtypes import DTypes
from tunery_compiler.workloads.samples import Sample, sized
from tunery_compiler.workloads.small_weights import (
    STEPS_FOR_EACH_EXTRA,
    are_few_large,
    are_small,
    have_small_sums,
)

# Each template that takes bytes, and the float templates whose workloads it is tried on.
SHAPES = {
    "dense": ["dense"],
    "matmul": ["matmul"],
    "direct_conv": ["direct_conv", "grouped_conv"],
    "integer_winograd": ["winograd_conv"],
    "integer_depthwise": ["depthwise_conv"],
    "byte_max_pool": ["max_pool"],
    "average_pool": ["average_pool"],
    "concatenate": ["concatenate"],
    "transpose": ["transpose"],
}
BY_NAME = {template.name: template for template in TEMPLATES}
OF_INTEGERS = [each for each in MICROKERNELS if each.sums == "int32"]
SATURATING = [each for each in OF_INTEGERS if each.needs_small_weights]
EXACT = DTypes(inputs="uint8", constants="int8", outputs="int32")


def with_any_microkernel(name, work, draw, seed, among=OF_INTEGERS):
    """Those that this CPU lacks are replaced by their twins."""
    listed = [each if each.runs_on(HOST) else each.portable for each in among]
    with mock.patch.object(micro, "MICROKERNELS", draw.sample(listed, len(listed))):
        template = BY_NAME[name](work, any_x86(draw, seed))
        return Candidate(template, template.settings.sample(draw))


def test_every_template_is_tried_on_floats_or_on_bytes():
    floats = (template.name for template in FLOAT_TEMPLATES)
    assert BY_NAME.keys() == {*SHAPES, *floats, *DECODER_TEMPLATES, *FIXED_TEMPLATES}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("name", SHAPES)
def test_any_knobs_give_the_right_result(name, seed):
    draw = random.Random(f"bytes{name}{seed}")
    work = quantised(workload_for(draw.choice(SHAPES[name]), draw), draw)
    candidate = with_any_microkernel(name, work, draw, seed)
    assert name in [template.name for template in templates_for(work, HOST)]

    tvm_runtime.use_threads(candidate.template.target.threads)
    CheckedKernel(candidate, TrialData(work))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", SHAPES)
def test_one_kernel_is_right_at_all_sizes_and_stays_within_its_tensors(name, seed, tmp_path):
    draw = random.Random(f"open bytes{name}{seed}")
    work = quantised(open_workload_for(draw.choice(SHAPES[name]), draw), draw)
    check_within_guards(with_any_microkernel(name, work, draw, seed), draw, tmp_path)


def check_within_guards(candidate, draw, folder):
    work = candidate.template.workload
    every = [sizes for sizes in some_sizes(work, draw) if sized(work, sizes).has_work]
    cases = [TrialData(work, Sample(tuple(sizes), 1)) for sizes in every]
    calls = [(data.arrays, data.sample.sizes) for data in cases]

    outputs = outputs_within_guards(candidate, calls, folder)

    assert cases
    for data, both in zip(cases, outputs, strict=True):
        for output in both:
            data.check([output])


@pytest.mark.parametrize("template", FLOAT_TEMPLATES, ids=lambda template: template.name)
def test_a_float_kernel_can_quantise_its_results(template):
    draw = random.Random(f"quantising{template.name}")
    changes = {"epilogue": ADD_BYTES, "dtypes": DTypes(outputs="uint8")}
    work = workload_for(template.name, draw)
    work = work.model_copy(update=changes) if work.takes_epilogue else work
    chosen = template(work, HOST)
    CheckedKernel(Candidate(chosen, chosen.settings.sample(draw)), TrialData(work))


@pytest.mark.parametrize("epilogue", [REQUANTISE, ADD_BYTES])
def test_a_trial_spreads_its_outputs_and_notices_one_that_is_a_step_off(epilogue):
    dtypes = EXACT.model_copy(update={"outputs": "uint8"})
    data = TrialData(Dense(rows=50, depth=900, columns=40, epilogue=epilogue, dtypes=dtypes))
    right = data.expected[0].astype(np.uint8)
    assert np.bincount(right.ravel()).max() < 0.1 * right.size
    data.check([right])

    def is_noticed(place):
        try:
            data.check([right + (np.arange(right.size) == place).reshape(right.shape)])
        except CallFailed:
            return True
        return False

    assert sum(map(is_noticed, range(500))) > 475


def extreme_case(work, weights, pixel, zero):
    data = TrialData(work, weights=(np.asarray(weights, work.dtypes.constants),))
    for array, value in zip(data.arrays.inputs, (pixel, zero, 0), strict=True):
        array[...] = value
    data.expected = work.reference(replace(data.arrays, outputs=()).map(lambda a: a.astype(float)))
    return data


def square(channels, **fields):
    axis = Axis(size=9, kernel=3, before=1, after=1, outputs=9)
    return Conv(batch=1, y=axis, x=axis, channels=channels, filters=16, **fields)


@pytest.mark.parametrize(
    "microkernel",
    [each for each in OF_INTEGERS if each.right == "int8" and each.runs_on(HOST)],
    ids=lambda each: each.name,
)
def test_no_microkernel_saturates_on_the_weights_that_it_is_given(microkernel):
    small = microkernel.needs_small_weights
    pairs = [(64, 64), (-64, -64), (127, 1), (-128, 0), (127, -128)]
    pairs += [] if small else [(127, 127), (-128, -128)]
    work = Dense(rows=7, depth=512, columns=len(pairs), dtypes=EXACT, small_weights=small)
    weights = np.tile(np.transpose(pairs), (256, 1))
    cases = [extreme_case(work, weights, *each) for each in ((255, 0), (0, 255), (255, 128))]
    with mock.patch.object(micro, "MICROKERNELS", [microkernel]):
        CheckedKernel(Candidates([DenseTemplate(work, HOST)]).default, *cases)


@pytest.mark.skipif(not x86.AVX2_PAIRS.runs_on(HOST), reason="It needs AVX2.")
def test_the_fast_instruction_does_saturate_and_so_refuses_larger_weights():
    work = Dense(rows=7, depth=64, columns=8, dtypes=EXACT, small_weights=True)
    data = extreme_case(work, np.tile([[65], [64]], (32, 8)), 255, 0)
    with mock.patch.object(micro, "MICROKERNELS", [x86.AVX2_PAIRS]):
        candidate = Candidates([DenseTemplate(work, HOST)]).default
    with pytest.raises(ValueError, match="would saturate"):
        CheckedKernel(candidate, data)
    unchecked = mock.patch("tunery_compiler.kernels.gemm.template.are_small", return_value=True)
    with unchecked, pytest.raises(CallFailed, match="output is off"):
        CheckedKernel(candidate, data)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", ["dense", "direct_conv"])
def test_a_few_large_weights_take_extra_steps_of_the_fast_instruction(name, seed, tmp_path):
    draw, is_open = random.Random(f"large{name}{seed}"), seed % 3 == 0
    work = (open_workload_for if is_open else workload_for)(name, draw)
    sizes = {"depth": 260, "columns": 43}
    sizes = sizes if name == "dense" else {"channels": 68, "filters": 43, "groups": 1}
    marks = {"small_weights": False, "few_large_weights": True}
    work = quantised(work.model_copy(update=sizes), draw, True).model_copy(update=marks)
    candidate = with_any_microkernel(name, work, draw, seed, SATURATING)
    data = TrialData(work)
    assert not are_small(data.arrays.constants[0])

    if is_open:
        check_within_guards(candidate, draw, tmp_path)
    else:
        tvm_runtime.use_threads(candidate.template.target.threads)
        CheckedKernel(candidate, data)


@pytest.mark.parametrize("microkernel", SATURATING, ids=lambda each: each.name)
def test_extra_steps_are_exact_until_their_room_is_full_and_then_refused(microkernel):
    lanes, steps = microkernel.lanes, 2 * STEPS_FOR_EACH_EXTRA
    work = Dense(rows=7, depth=4 * steps, columns=2 * lanes, dtypes=EXACT, few_large_weights=True)
    weights = np.full(work.weight_shape, 64, np.int8)
    weights[-16:, lanes:] = np.tile([127, -128], lanes // 2)
    with mock.patch.object(micro, "MICROKERNELS", [microkernel]):
        candidate = Candidates([DenseTemplate(work, HOST)]).default
    assert are_few_large(weights, lanes)

    CheckedKernel(candidate, *(extreme_case(work, weights, *each) for each in ((255, 0), (0, 255))))

    weights[0, 0] = 65
    assert not are_few_large(weights, lanes)
    with pytest.raises(ValueError, match="would saturate"):
        candidate.pack(weights)


def test_weights_are_small_only_if_any_two_neighbours_are():
    assert are_small(np.array([[127], [-128], [0], [64], [64]], np.int8))
    assert not are_small(np.array([[0], [65], [64], [0]], np.int8))
    assert not are_small(np.array([[0], [-128], [-1], [0]], np.int8))


@pytest.mark.parametrize(("dtype", "low", "high"), [("int8", -128, 127), ("int16", -255, 255)])
@pytest.mark.parametrize("outputs", [2, 3, 4])
def test_winograd_is_exact_up_to_the_largest_sums_that_it_takes(outputs, dtype, low, high):
    def template(channels):
        dtypes = EXACT.model_copy(update={"constants": dtype})
        return IntegerWinogradTemplate(square(channels, dtypes=dtypes), HOST)

    most = max(n for n in range(8, 2000) if outputs in template(n).output_sizes)
    work, signs = template(most).workload, np.random.default_rng(0).random((3, 3, 1, 16)) < 0.5
    signs[..., :2] = [False, True]
    weights = np.where(signs, high, low) if dtype == "int8" else signs * np.tile([low, high], 8)
    weights = np.broadcast_to(weights, work.weight_shape)
    # Stripes of this period give the largest transforms.
    stripes = 255 * np.equal.outer(*[np.arange(9) % 4 < 2] * 2)[:, :, None]
    cases = [extreme_case(work, weights, *each) for each in ((255, 0), (0, 255), (stripes, 0))]
    chosen = template(most)
    CheckedKernel(Candidate(chosen, chosen.settings.nearest({"outputs": outputs})), *cases)


def test_the_largest_patches_take_many_channels_only_with_small_sums():
    work = square(256, dtypes=EXACT, small_sums=True)
    weights = np.full(work.weight_shape, 57, np.int8) * np.tile([1, -1], 8).astype(np.int8)
    template = IntegerWinogradTemplate(work, HOST)
    candidate = Candidate(template, template.settings.nearest({"outputs": 4}))
    assert have_small_sums(weights) and not have_small_sums(weights + 1)

    CheckedKernel(candidate, *(extreme_case(work, weights, *each) for each in ((255, 0), (0, 255))))

    with pytest.raises(ValueError, match="could overflow"):
        candidate.pack(weights + 1)
    assert 4 not in IntegerWinogradTemplate(square(256, dtypes=EXACT), HOST).output_sizes
