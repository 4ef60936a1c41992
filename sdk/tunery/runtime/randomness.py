"""The state that a model's random operators draw from. The model's own code keeps none."""

import itertools
import operator
import os

import numpy as np

from tunery.arrays import Array, aligned_copy
from tunery.constants import MOST_SEED
from tunery.errors import InputError


class RandomStates:
    def __init__(self, seed: int | None) -> None:
        self._seed, self._calls = None if seed is None else _checked(seed), itertools.count()

    def next(self) -> Array:
        """Without a seed each call gets a new one, so forked children do not repeat each other."""
        seed = int.from_bytes(os.urandom(8), "little") if self._seed is None else self._seed
        return aligned_copy(np.array([seed, next(self._calls)], np.uint64).view(np.int64))


def _checked(seed: int) -> int:
    if hasattr(seed, "__index__") and 0 <= operator.index(seed) <= MOST_SEED:
        return operator.index(seed)
    message = f"A seed is a whole number from 0 to {MOST_SEED}, not {seed!r}."
    raise InputError("invalid_request", message)
