"""Quantised files, each with the float model that it was made from."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.models import convnets, transformers
from benchmarks.models.real_inputs import Inputs, photos, prose
from benchmarks.models.writer import INPUT, BenchmarkModel, download
from tunery_compiler.verification.reference import import_onnxruntime

_CALIBRATION_INPUTS, _TEST_INPUTS = 16, 20
MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass(frozen=True)
class QuantisedModel(BenchmarkModel):
    original: BenchmarkModel
    tests: list[Inputs] = field(repr=False)  # Real ones, which the quantiser has not seen.


Recipe = Callable[[Path], QuantisedModel]
Quantiser = Callable[[Path, Path, list[Inputs]], None]  # Reads one file, and writes the other.


def _quantisation() -> Any:
    import_onnxruntime()
    from onnxruntime import quantization

    logging.getLogger().setLevel(logging.ERROR)  # It gives advice on every file.
    return quantization


def static(form: str = "QDQ", activations: str = "QUInt8", **settings: Any) -> Quantiser:
    def quantise(source: Path, path: Path, calibration: list[Inputs]) -> None:
        tools = _quantisation()
        tools.quant_pre_process(source, path, skip_symbolic_shape=True)  # It folds BatchNorm.
        tools.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=partial(next, iter(calibration), None)),
            quant_format=tools.QuantFormat[form],
            activation_type=tools.QuantType[activations],
            **{"per_channel": True} | settings,
        )

    return quantise


def dynamic(weights: str = "QInt8", **settings: Any) -> Quantiser:
    def quantise(source: Path, path: Path, _: list[Inputs]) -> None:
        tools = _quantisation()
        tools.quant_pre_process(source, path, skip_symbolic_shape=True)
        tools.quantize_dynamic(path, path, weight_type=tools.QuantType[weights], **settings)

    return quantise


def _of_images(recipe: Callable[[Path], BenchmarkModel], quantise: Quantiser) -> Recipe:
    def make(folder: Path) -> QuantisedModel:
        original, path = recipe(folder), folder / "quantised.onnx"
        batch, _, side, _ = original.inputs[INPUT].shape
        inputs = photos(folder, batch, side)
        quantise(original.path, path, list(itertools.islice(inputs, _CALIBRATION_INPUTS)))
        return _with_tests(path, original, inputs)

    return make


def hub_minilm(folder: Path, batch: int = 1, length: int = 128) -> QuantisedModel:
    """As published (Apache-2.0): dynamic quantisation, with weights of 7 bits."""
    path = download(MINILM, "onnx/model_quantized.onnx")
    original = transformers.minilm(folder, batch, length)
    return _with_tests(path, original, prose(MINILM, batch, length))


def _with_tests(path: Path, original: BenchmarkModel, inputs: Iterator[Inputs]) -> QuantisedModel:
    tests = list(itertools.islice(inputs, _TEST_INPUTS))
    return QuantisedModel(path, tests[0], original, tests)


HEADLINE: dict[str, Recipe] = {
    "resnet18": _of_images(convnets.resnet18, static()),
    "resnet50": _of_images(convnets.resnet50, static()),
    "mobilenet_v2": _of_images(convnets.mobilenet_v2, static()),
    "minilm": hub_minilm,
}
OTHERS: dict[str, Recipe] = {
    "resnext50": _of_images(convnets.resnext50, static()),
    "shufflenet_v2": _of_images(convnets.shufflenet_v2, static()),
    "densenet121": _of_images(convnets.densenet121, static()),
    "convnext_tiny": _of_images(convnets.convnext_tiny, static()),
    # Quantising all its operators would ruin it.
    "vit_b16": _of_images(
        transformers.vit_b16, static(op_types_to_quantize=["Conv", "Gemm", "MatMul"])
    ),
    "vit_b16_dynamic": _of_images(transformers.vit_b16, dynamic("QUInt8")),
    "resnet18_batch4": _of_images(partial(convnets.resnet18, batch=4), static()),
    "resnet18_dynamic": _of_images(convnets.resnet18, dynamic("QUInt8")),
    "resnet50_qlinear": _of_images(convnets.resnet50, static("QOperator", per_channel=False)),
    "mobilenet_v2_signed": _of_images(convnets.mobilenet_v2, static(activations="QInt8")),
    "minilm_4x77": partial(hub_minilm, batch=4, length=77),
    "minilm_1x16": partial(hub_minilm, length=16),
}
