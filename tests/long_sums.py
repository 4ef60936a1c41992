"""Workloads and data on which a plain float32 sum drifts."""

import numpy as np

from tunery_compiler.workloads import Axis, Normalise, Pool, Softmax


def _pool(y, x):
    return Pool(operator="average_pool", batch=1, y=y, x=x, channels=9)


def _whole(size):
    return Axis(size=size, kernel=size, outputs=1)


_SLIDING = Axis(size=5002, kernel=5000, stride=2, before=3, after=3, outputs=5)
LONG_WORKLOADS = {
    "layer_norm": Normalise(rows=5, channels=768, centres=True, epsilon=1e-12),
    "long_layer_norm": Normalise(rows=2, channels=300_001, centres=True, epsilon=1e-5),
    "rms_norm": Normalise(rows=2, channels=300_001, centres=False, epsilon=1e-5),
    "softmax": Softmax(rows=2, channels=300_001),
    "global_pool": _pool(_whole(100), _whole(100)),
    "tall_pool": _pool(_SLIDING, Axis(size=4, kernel=2, outputs=3)),
    "wide_pool": _pool(_whole(2), _SLIDING),
}


def awkward(shape, dtype=np.float32):
    """Flat, flat but for the first value, and noisy but far from zero."""
    flat, noise = np.full(shape, 1000.1), np.random.default_rng(0).standard_normal(shape)
    spotted = np.full(shape, 0.1)
    spotted.flat[0] = 0.7
    return [each.astype(dtype) for each in (flat, spotted, flat + noise, flat + noise / 100)]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=2e-6 * np.abs(expected).max())
