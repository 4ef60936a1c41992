"""The scale at which each value of an output is judged."""

import numpy as np

from tunery.arrays import Array

_LEAST_OUTLIER = 2.0**13  # Masks start at -1e4.
_GAP_OCTAVES = 4
_FEWEST_OF_TWO_KINDS = 3  # Of a pair, such as two logits, one may always be near zero.
_PEAK_OVER_TYPICAL = 8  # Of normally distributed values: the largest over their geometric mean.
# Shares of the output's largest magnitude. The fewer values a slice has, the higher its floor.
_HIGHEST_FLOOR, _LOWEST_FLOOR = 5e-2, 2e-3


def outliers(magnitudes: Array) -> Array:
    """Where values are huge and far above all others, as a mask's are, however many they are."""
    if magnitudes.max(initial=0) >= _LEAST_OUTLIER:
        exponents = np.frexp(np.maximum(magnitudes[magnitudes > 0], 1))[1]
        octaves = np.flatnonzero(np.bincount(exponents))
        bounds = np.ldexp(0.5, octaves)
        above_gap = np.diff(octaves, prepend=0) > _GAP_OCTAVES
        if (found := bounds[above_gap & (bounds >= _LEAST_OUTLIER)]).size:
            return magnitudes >= found[0]
    return np.zeros(magnitudes.shape, bool)


def like_scales(shares: Array, is_nonzero: Array) -> Array:
    """For each value, the scale of the smallest slice that it lies in, or its own if that is more.

    A slice is all the values with one index along one axis: a channel, a row or a column.
    `shares` and the result are magnitudes over the largest. `is_nonzero` counts both sides' values.
    """
    if shares.size < _FEWEST_OF_TWO_KINDS:
        return np.ones_like(shares)
    is_positive = shares > 0
    logs = np.log(shares, out=np.zeros_like(shares), where=is_positive)
    scales = np.ones_like(shares)
    axes = range(shares.ndim)
    for across in (axes, *([a for a in axes if a != axis] for axis in axes)):
        others = tuple(across)
        count = np.maximum(is_positive.sum(others, keepdims=True), 1)
        typical = np.exp(logs.sum(others, np.float64, keepdims=True) / count)
        peak = np.minimum(_PEAK_OVER_TYPICAL * typical, shares.max(others, keepdims=True))
        # Of m slices with n values of one kind, one is smaller by m ** (1 / n) by chance alone.
        chance = count.size ** (1 / count)
        evidence = np.sqrt(np.maximum(is_nonzero.sum(others, keepdims=True), 1))
        floor = np.maximum(_HIGHEST_FLOOR / evidence, _LOWEST_FLOOR)
        np.minimum(scales, np.maximum(peak * chance, floor), out=scales)
    return np.maximum(scales, shares, out=scales)


def most_among_like(amounts: Array, scales: Array) -> Array:
    """For each value, the largest amount at any value whose scale is not much above its own."""
    octaves = np.frexp(scales)[1]
    octaves -= octaves.min()
    most = np.zeros(octaves.max() + 3, amounts.dtype)
    np.maximum.at(most, octaves.ravel(), amounts.ravel())
    return np.maximum.accumulate(most)[octaves + 2]
