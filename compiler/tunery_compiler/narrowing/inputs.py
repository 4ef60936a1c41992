"""Splits the calibration inputs, so that no error is measured on those that led to it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tunery.arrays import Array, read_npz

_MOST_IN_A_PART = 512  # More would hardly narrow the margin.


@dataclass(frozen=True)
class InputFile:
    name: str  # The user's.
    path: Path

    def read(self) -> dict[str, Array]:
        return read_npz(self.path, self.name)


@dataclass(frozen=True)
class Split:
    fitting: list[InputFile]  # They give the scales, and each layer's sensitivity.
    guiding: list[InputFile]  # The search compares its plans on them.
    held_out: list[InputFile]  # They only accept or reject its choice.


def split(files: Mapping[str, Path]) -> Split:
    """In thirds. They come in the order of their digests, which is as good as shuffled."""
    shuffled = [InputFile(*each) for each in files.items()]
    first = math.ceil(len(shuffled) / 3)
    second = first + math.ceil((len(shuffled) - first) / 2)
    parts = shuffled[second:], shuffled[first:second], shuffled[:first]
    return Split(*(part[:_MOST_IN_A_PART] for part in parts))
