"""The templates that take only fixed sizes: right, with NaN in its place, and within bounds."""

import random
from dataclasses import replace

import numpy as np
import pytest

from tests.compiling import HOST
from tests.guards import outputs_within_guards
from tests.kernels import any_x86, built
from tests.non_finite import NON_FINITE, assert_same, planted
from tests.workloads import FIXED_TEMPLATES, workload_for
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.catalogue import TEMPLATES
from tunery_compiler.kernels.cpu.strassen.template import StrassenTemplate
from tunery_compiler.measuring.trial_data import TrialData
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Dense

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BY_NAME = {template.name: template for template in TEMPLATES}
SEEDS = dict.fromkeys(FIXED_TEMPLATES, 6) | {"depth_first": 18, "layer_by_layer": 2}


@pytest.mark.parametrize(("name", "seed"), [(n, s) for n in SEEDS for s in range(SEEDS[n])])
def test_any_knobs_give_the_right_result(name, seed, tmp_path):
    draw, generator = random.Random(f"{name}{seed}"), np.random.default_rng(seed)
    work = workload_for(name, draw)
    chosen, arrays = BY_NAME[name](work, any_x86(draw, seed)), TrialData(work).arrays
    assert chosen.accepts(work)
    spoilt = (planted(*arrays.inputs, generator, 2, [value]) for value in NON_FINITE[1:])
    calls = [(arrays, ()), *((replace(arrays, inputs=(each,)), ()) for each in spoilt)]

    outputs = outputs_within_guards(
        Candidate(chosen, chosen.settings.sample(draw)), calls, tmp_path
    )

    for (given, _), both in zip(calls, outputs, strict=True):
        for output in both:
            assert_same(output, *work.reference(given), atol=1e-3)


PRODUCT = Dense(rows=96, depth=256, columns=256)


@pytest.fixture(scope="module")
def strassen():
    chosen = StrassenTemplate(PRODUCT, HOST)
    run = built(Candidate(chosen, chosen.settings.default(chosen.estimate)))
    return lambda left, weights: run([left.astype("f4")], [weights.astype("f4")])


@pytest.fixture
def sides():
    generator = np.random.default_rng(0)
    return generator.normal(size=(96, 256)), generator.normal(size=(256, 256))


def sizes(count, seed):
    return 10.0 ** np.random.default_rng(seed).uniform(-6, 6, count)


def assert_as_accurate_as_a_plain_sum(found, left, weights):
    left, weights = (each.astype("f4").astype(float) for each in (left, weights))
    assert (np.abs(found - left @ weights) <= 2e-6 * (np.abs(left) @ np.abs(weights))).all()


@pytest.mark.parametrize("uneven", ["rows", "depth", "columns", "rows and depth"])
def test_strassen_lets_no_large_half_drown_a_small_one(strassen, sides, uneven):
    left, weights = sides
    left = left * sizes((96, 1), 1) if "rows" in uneven else left
    weights = weights * sizes(256, 2) if "columns" in uneven else weights
    if "depth" in uneven:  # As with features that were never normalised.
        left, weights = left * sizes(256, 3), weights / sizes(256, 3)[:, None]

    assert_as_accurate_as_a_plain_sum(strassen(left, weights), left, weights)


def test_strassen_is_not_misled_by_a_column_of_huge_weights(strassen, sides):
    left, weights = sides
    weights[::3, 9] *= 300

    found = strassen(left, weights)

    assert_as_accurate_as_a_plain_sum(found, left, weights)


def test_strassen_gives_exact_zeros_for_rows_and_columns_of_zeros(strassen, sides):
    left, weights = sides
    left[4], weights[:, 7] = 0, 0

    assert_as_accurate_as_a_plain_sum(strassen(left, weights), left, weights)


def test_an_output_that_ignores_a_huge_input_is_not_disturbed_by_it(strassen, sides):
    left, weights = sides
    left[:, :8] *= 1e9
    weights[:8, ::2] = 0

    assert_as_accurate_as_a_plain_sum(strassen(left, weights), left, weights)


def test_strassen_keeps_a_nan_among_the_weights_in_its_column(strassen, sides):
    left, weights = sides
    weights[3, 5] = np.nan

    assert_same(strassen(left, weights), left @ weights)


def test_strassen_keeps_the_signs_of_tiny_weights_and_the_zeros_of_pruned_ones(strassen, sides):
    left, weights = sides
    weights[[1, 200]] *= np.random.default_rng(0).choice([1, 1e-12, 0], (2, 256))
    left[0, 1], left[3, 200] = np.inf, -np.inf

    assert_same(strassen(left, weights), np.einsum("ik,kj->ij", left, weights))


def test_only_a_trial_chooses_strassen():
    task = Task(Dense(rows=400, depth=1024, columns=4096), HOST, calls=1)

    assert min(task.candidates, key=lambda each: each.cycles).template.name == "strassen"
    assert {each.template.name for each in task.candidates.by_estimate()} == {"dense"}
