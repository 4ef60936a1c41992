"""Plants NaN and infinities, and compares where they end up."""

import numpy as np

NON_FINITE = [np.nan, -np.nan, np.inf, -np.inf]


def planted(array, random, count, values=NON_FINITE):
    result = array.copy()
    result.flat[random.integers(array.size, size=count)] = random.choice(values, count)
    return result


def assert_same(actual, expected, atol=5e-4):
    """NaN and each infinity must be in the same places."""
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=atol)
