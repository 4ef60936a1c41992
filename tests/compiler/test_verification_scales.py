"""The rule judges each value at the scale of its like."""

import numpy as np
import pytest
import scipy

from tunery_compiler.verification.comparison import Rounding, Spread, compare

DETECTIONS = [(1, 84, 500), (1, 500, 85), (1, 5, 300), (300, 6), (3, 6), (1, 6), (6,), (2, 85)]


def mismatch(actual, expected, rounding=None):
    return compare({"y": actual}, {"y": expected}, rounding).mismatch


def detections(shape, top_score, dtype=np.float32):
    """Boxes of 640 pixels and their scores, and where the scores are."""
    random, axis = np.random.default_rng(0), 1 if shape[1:2] in ((84,), (5,)) else len(shape) - 1
    is_score = np.indices(shape)[axis] >= 4
    scores = top_score * random.uniform(0.2, 1, shape)
    return np.where(is_score, scores, random.uniform(20, 640, shape)).astype(dtype), is_score


def rounded_otherwise(values):
    """As by another runtime: off by a share of itself, and by a share of a score."""
    noise = np.random.default_rng(1).standard_normal((2, *values.shape))
    return (values * (1 + 1e-5 * noise[0]) + 1e-6 * noise[1]).astype(values.dtype)


@pytest.mark.parametrize("shape", DETECTIONS, ids=str)
@pytest.mark.parametrize("factor", [0, 0.5, -1])
def test_wrong_scores_beside_boxes_fail(shape, factor):
    right, is_score = detections(shape, 0.4)
    wrong = np.where(is_score, factor * right, right)
    assert mismatch(wrong, right) and mismatch(right, wrong)
    assert mismatch(rounded_otherwise(right), right) is None


@pytest.mark.parametrize(("top_score", "dtype"), [(0.005, np.float32), (0.1, np.float16)])
def test_low_scores_are_seen_where_there_are_many(top_score, dtype):
    right, is_score = detections((1, 5, 2000), top_score, dtype)
    wrong = np.where(is_score, 0, right)
    assert mismatch(wrong, right) and mismatch(right, wrong)


@pytest.mark.parametrize("mask", [-1e4, -1e9, 1e9, np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("share", [0.001, 0.5, 0.999])
@pytest.mark.parametrize("shape", [(1, 1000), (2, 40, 40)], ids=str)
def test_wrong_logits_beside_a_mask_fail(mask, share, shape):
    random = np.random.default_rng(0)
    logits = random.standard_normal(shape, np.float32)
    is_masked = random.permutation(logits.size).reshape(shape) < share * logits.size

    def masked(values):
        return np.where(is_masked, values + np.float32(mask), values)

    right = masked(logits)
    for wrong in (masked(-logits), masked(0 * logits), masked(1.01 * logits), logits):
        assert mismatch(wrong, right) and mismatch(right, wrong)
    assert mismatch(masked(rounded_otherwise(logits)), right) is None


def test_each_of_two_masks_is_judged_by_itself():
    right = np.array([1, 2, -1e4, -3e38], np.float32)
    assert "at [2] it is 0, not -10000" in mismatch(np.float32([1, 2, 0, -3e38]), right)


@pytest.mark.parametrize("shape", [(1, 1000), (2, 1000), (8, 10), (1, 64, 7, 7)], ids=str)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e3])
def test_values_of_one_kind_keep_one_tolerance(shape, scale):
    """None is held to more for being near zero by chance."""
    for seed in range(20):
        values, noise = scale * np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
        assert mismatch(values + 5e-5 * noise, values) is None
        assert mismatch(values + 5e-3 * noise, values)


@pytest.mark.parametrize("shape", [(1, 1000), (4, 1000), (1, 512, 7, 7), (200, 8)], ids=str)
@pytest.mark.parametrize("activation", ["softmax", "relu"])
def test_tiny_probabilities_and_nearly_dead_channels_pass(shape, activation):
    random = np.random.default_rng(0)
    values, noise = random.standard_normal((2, *shape), np.float32)
    if activation == "softmax":
        pair = [scipy.special.softmax(20 * each, 1) for each in (values + 3e-6 * noise, values)]
    else:
        values -= np.float32(random.uniform(0, 4, (1, shape[1], *[1] * len(shape[2:]))))
        pair = [np.maximum(each, 0) for each in (values + 3e-6 * noise, values)]
    assert mismatch(*pair) is None


def test_the_spread_of_boxes_excuses_no_score():
    right, is_score = detections((1, 84, 100), 0.4)
    rounding = Rounding(spreads={"y": Spread(np.where(is_score, 0.004, 5), step=0.004)})
    assert mismatch(right + np.float32(np.where(is_score, 0.004, 5)), right, rounding) is None
    assert mismatch(np.where(is_score, 0, right), right, rounding)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_no_spread_excuses_a_plainly_wrong_quantised_output(dtype):
    values = np.random.default_rng(0).normal(0, 10, 1000)
    values[0] = 120  # It alone would allow all the others to be anything.
    offset = 128 * (dtype == np.uint8)
    right, near, zeroed, far = (
        (offset + each.round()).astype(dtype)
        for each in (values, values + 1, values * (values > 50), values * (values < 50))
    )
    rounding = Rounding(spreads={"y": Spread(np.full(1000, 1e3), step=1)})
    assert mismatch(near, right, rounding) is None
    assert mismatch(far, right, rounding)
    assert mismatch(zeroed, right, rounding)


def test_one_tie_does_not_let_every_value_move_by_a_step():
    right = np.arange(100, dtype=np.uint8)
    rounding = Rounding(spreads={"y": Spread(np.float32(right == 7), step=1)})
    assert mismatch(right + (right == 7), right, rounding) is None
    assert "L2 norm" in mismatch(right + 1, right, rounding)


def test_float_rounding_never_earns_more_than_the_tolerance_of_the_largest_value():
    right = np.linspace(-1, 1, 50, dtype=np.float32)
    assert mismatch(right + 2e-3, right, Rounding(spreads={"y": Spread(np.ones(50))}))


def test_a_label_may_only_change_as_noise_changes_it():
    right = np.arange(40) * 20

    def with_labels(**changes):
        labels = right.copy()
        labels[[int(place[1:]) for place in changes]] = list(changes.values())
        return labels

    rounding = Rounding(labels={"y": [right, with_labels(_3=900)]})
    assert mismatch(with_labels(_3=900), right, rounding) is None
    assert mismatch(with_labels(_3=61), right, rounding)
    assert mismatch(with_labels(_4=81), right, rounding)
    assert mismatch(right + 1, right, Rounding(labels={"y": [right, right + 1]}))
