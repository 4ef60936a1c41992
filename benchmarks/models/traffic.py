"""Models with open sizes, and the calls that they get."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.models import convnets, ocr, transformers
from benchmarks.models.writer import INPUT, noise
from tunery.arrays import Array

Inputs = dict[str, Array]

_SHORTEST, _LONGEST = 4, 256


@dataclass(frozen=True)
class Traffic:
    path: Path
    inputs_of: Callable[..., Inputs]  # Takes the sizes of the first input.
    rows: Mapping[str, Sequence[Inputs]]
    small_shapes: Sequence[Sequence[int]]  # Quick enough for thousands of calls.
    shapes: dict[str, list[int | None]] = field(default_factory=dict)  # What the file omits.


def _lengths(count: int) -> list[int]:
    """Log-normal around 24, with both extremes among them."""
    drawn = np.random.default_rng(0).lognormal(np.log(24), 0.9, count - 2)
    return [_SHORTEST, *drawn.clip(_SHORTEST, _LONGEST).astype(int).tolist(), _LONGEST]


def minilm(folder: Path) -> Traffic:
    texts, random = transformers.texts, np.random.default_rng(0)
    batches = [random.choice(_lengths(200), count).tolist() for count in range(3, 14, 2)]
    return Traffic(
        transformers.minilm(folder).path,
        lambda batch, length: texts(*[length] * batch),
        {
            "Single texts of 4 to 256 tokens": [texts(length) for length in _lengths(40)],
            "Batches of 3 to 13 such texts": [texts(*batch) for batch in batches],
            "1, 2, 3, 511 and 512 tokens": [texts(length) for length in (1, 2, 3, 511, 512)],
        },
        [(batch, length) for batch in (1, 2, 3) for length in range(1, 24 // batch)],
    )


def distilgpt2(folder: Path) -> Traffic:
    def inputs_of(batch: int, length: int) -> Inputs:
        return {INPUT: transformers.tokens(batch, length)}

    shapes = [(1, 7), (1, 19), (1, 45), (2, 23), (1, 150), (3, 37)]
    rows = {"1 to 3 texts of 7 to 150 tokens": [inputs_of(*shape) for shape in shapes]}
    small = [(1, length) for length in range(1, 9)]
    return Traffic(transformers.distilgpt2(folder), inputs_of, rows, small)


def ocr_detection(folder: Path) -> Traffic:
    sides = [(320, 480), (640, 448), (736, 992), (960, 672)]
    rows = {"Pages of 320 x 480 to 736 x 992": [ocr.printed(1, 3, *each) for each in sides]}
    return Traffic(ocr.detection(folder), ocr.printed, rows, _small_images(32, 128))


def ocr_recognition(folder: Path) -> Traffic:
    widths = np.random.default_rng(0).permutation(np.geomspace(40, 1200, 12).astype(int))
    shapes = [(1, 3, ocr.LINE_HEIGHT, width) for width in widths]
    return Traffic(
        ocr.recognition(folder),
        ocr.printed,
        {"Lines 40 to 1,200 pixels wide": [ocr.printed(*shape) for shape in shapes]},
        [(1, 3, ocr.LINE_HEIGHT, width) for width in range(16, 80)],
        {"x": [None, 3, ocr.LINE_HEIGHT, None]},
    )


def _small_images(step: int, largest: int) -> list[tuple[int, ...]]:
    sides = range(32, largest + 1, step)
    return [(1, 3, height, width) for height in sides for width in sides]


def _images(path: Path) -> Traffic:
    shapes = [(1, 3, 160, 200), (1, 3, 296, 232), (3, 3, 136, 104), (1, 3, 360, 488)]
    rows = {"1 or 3 images of 136 x 104 to 360 x 488": [noise(*shape) for shape in shapes]}
    return Traffic(path, noise, rows, _small_images(8, 64))


TRAFFIC: dict[str, Callable[[Path], Traffic]] = {
    "minilm": minilm,
    "ocr_detection": ocr_detection,
    "ocr_recognition": ocr_recognition,
    "distilgpt2": distilgpt2,
    "resnet18": lambda folder: _images(convnets.with_open_sizes(convnets.resnet18(folder))),
    "mobilenet_v2": lambda folder: _images(convnets.with_open_sizes(convnets.mobilenet_v2(folder))),
    "unet": lambda folder: _images(convnets.unet(folder)),
}
