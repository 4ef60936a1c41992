"""How far a model's outputs are from the float32 model's, and how far they may be on new inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy

from tunery.arrays import Array
from tunery.documents.accuracy import OutputAccuracy

_CONFIDENCE = 0.975
# One odd input makes a margin huge, though other inputs will seldom have one like it.
_FORESEEN_MARGINS = 1.05, 1.3


class Gap(NamedTuple):
    """Of one output, for one set of inputs: two squared norms, or two counts of labels."""

    difference: float
    size: float
    is_of_labels: bool


def gap(actual: Array, expected: Array) -> Gap:
    if expected.dtype.kind != "f":
        size = max(actual.size, expected.size)
        changed = np.count_nonzero(actual != expected) if actual.shape == expected.shape else size
        return Gap(float(changed), size, True)
    finite = np.isfinite(expected)
    norm = _squared_norm(expected[finite])
    if actual.shape != expected.shape:  # Such as a detector's, with one box more.
        return Gap(max(norm, _squared_norm(actual)), norm, False)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return Gap(math.inf, norm, False)
    return Gap(_squared_norm(actual[finite].astype(np.float64) - expected[finite]), norm, False)


def gaps(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> dict[str, Gap]:
    return {name: gap(actual[name], array) for name, array in expected.items()}


def _squared_norm(values: Array) -> float:
    with np.errstate(over="ignore"):
        total = float(np.square(values, dtype=np.float64).sum())
    return math.inf if math.isnan(total) else total


@dataclass(frozen=True)
class OutputError:
    """A ratio of two sums over the inputs. Its deviation is that of the delta method."""

    ratio: float
    deviation: float  # Of one input's part in it.
    size: float  # Of one input's output.
    is_of_labels: bool

    @classmethod
    def of(cls, found: Sequence[Gap]) -> "OutputError":
        differences, sizes, _ = np.array(found, np.float64).T
        is_of_labels, size = found[0].is_of_labels, float(sizes.mean())
        if not size or not np.isfinite(differences).all():
            return cls(math.inf if differences.any() else 0, 0, size, is_of_labels)
        ratio = float(differences.sum() / sizes.sum())
        deviation = float(np.std(differences - ratio * sizes, ddof=1)) / size
        return cls(ratio, deviation, size, is_of_labels)

    @property
    def measured(self) -> float:
        return self.ratio if self.is_of_labels else math.sqrt(self.ratio)

    def bound(self, inputs: int, extra: float = 0) -> float:
        """With the margin that so many inputs leave, and `extra` standard errors."""
        quantile = float(scipy.special.stdtrit(inputs - 1, _CONFIDENCE))
        margin = (quantile + extra) * self.deviation / math.sqrt(inputs)
        if not self.is_of_labels:  # On a logarithmic scale, since a few inputs have large errors.
            return math.sqrt(self.ratio * math.exp(margin / self.ratio)) if self.ratio else 0
        # That none of a few labels has changed says little, so the next one is taken to change.
        labels = inputs * self.size
        return min(((self.ratio + margin) * labels + 1) / (labels + 1), 1) if labels else 0


@dataclass(frozen=True)
class ModelError:
    outputs: dict[str, OutputError]
    inputs: int

    @classmethod
    def of(cls, by_input: Sequence[Mapping[str, Gap]]) -> "ModelError":
        outputs = {name: OutputError.of([each[name] for each in by_input]) for name in by_input[0]}
        return cls(outputs, len(by_input))

    @property
    def measured(self) -> float:
        return max(each.measured for each in self.outputs.values())

    @property
    def bound(self) -> float:
        return max(each.bound(self.inputs) for each in self.outputs.values())

    def foreseen_bound(self, inputs: int) -> float:
        """One that as many other inputs will mostly keep. Both samples have their own luck."""
        extra = math.sqrt(1 + inputs / self.inputs)

        def foreseen(error: OutputError) -> float:
            least, most = (factor * error.measured for factor in _FORESEEN_MARGINS)
            bound = error.bound(inputs, extra)
            return bound if error.is_of_labels else min(max(bound, least), most)

        return max(map(foreseen, self.outputs.values()))

    def described(self) -> list[OutputAccuracy]:
        return [
            OutputAccuracy(
                name=name,
                kind="labels" if each.is_of_labels else "values",
                error=each.bound(self.inputs),
                measured_error=each.measured,
            )
            for name, each in self.outputs.items()
        ]
