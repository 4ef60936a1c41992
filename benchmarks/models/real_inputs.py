"""Photographs and texts. Noise would calibrate a model wrongly, and hide its error."""

import itertools
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Padding, Tokenizer, Truncation

from benchmarks.models.writer import INPUT, download, wheel
from tunery.arrays import Array
from tunery_compiler.measuring.racing import Runner

Inputs = dict[str, Array]

# From scikit-image, in the public domain or CC0: by NASA, Stefan van der Walt, Rachel Michetti,
# SpaceX and Lav Varshney.
_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg", "camera.png")
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def photos(folder: Path, batch: int, side: int = 224) -> Iterator[Inputs]:
    """Ever new crops, normalised as for ImageNet."""
    with zipfile.ZipFile(wheel("scikit-image==0.25.2", folder)) as files:
        images = [Image.open(files.open(f"skimage/data/{n}")).convert("RGB") for n in _PHOTOS]
    random, sources = np.random.default_rng(1), itertools.cycle(images)

    def crop(image: Image.Image) -> Array:
        size = int(min(image.size) * random.uniform(0.5, 1))
        left, top = (int(random.integers(room - size + 1)) for room in image.size)
        pixels = np.asarray(image.resize((side, side), box=(left, top, left + size, top + size)))
        return ((pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION).transpose(2, 0, 1)

    while True:
        yield {INPUT: np.array([crop(next(sources)) for _ in range(batch)], np.float32)}


def prose(repository: str, batch: int, length: int, paragraphs: int = 3) -> Iterator[Inputs]:
    """Passages of this project's manual, as the inputs of a BERT."""
    tokenizer = Tokenizer.from_file(str(download(repository, "tokenizer.json")))
    tokenizer.truncation, tokenizer.padding = Truncation(length), Padding(length=length)
    encode = tokenizer.compile().encode
    pages = sorted(Path(__file__).parents[2].glob("docs/*.md"))
    blocks = (each for page in pages for each in page.read_text("utf-8").split("\n\n"))
    texts = itertools.cycle(each for each in blocks if re.match(r"[A-Z][a-z]+ [a-z]", each))
    while True:
        encodings = [encode(" ".join(itertools.islice(texts, paragraphs))) for _ in range(batch)]
        yield {
            "input_ids": np.array([each.ids for each in encodings]),
            "attention_mask": np.array([each.attention_mask for each in encodings]),
            "token_type_ids": np.array([each.type_ids for each in encodings]),
        }


def relative_errors(
    runners: Mapping[str, Runner], original: Runner, tests: Sequence[Inputs]
) -> dict[str, float]:
    """Each one's L2 distance from the float model, as a share of its norm, over all the inputs."""

    def outputs(run: Runner) -> Array:
        return np.array([next(iter(run(inputs).values())) for inputs in tests], np.float64)

    expected = outputs(original)
    return {
        name: float(np.linalg.norm(outputs(run) - expected) / np.linalg.norm(expected))
        for name, run in runners.items()
    }
