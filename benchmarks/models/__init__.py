"""The benchmark models. Those that name no published weights have seeded ones."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.models import convnets, transformers
from benchmarks.models.writer import BenchmarkModel

Recipes = dict[str, Callable[[Path], BenchmarkModel]]

HEADLINE: Recipes = {
    "resnet18": convnets.resnet18,
    "resnet50": convnets.resnet50,
    "mobilenet_v2": convnets.mobilenet_v2,
    "minilm": transformers.minilm,
    "vit_b16": transformers.vit_b16,
}
OTHER_FAMILIES: Recipes = {
    "resnext50": convnets.resnext50,
    "convnext_tiny": convnets.convnext_tiny,
    "shufflenet_v2": convnets.shufflenet_v2,
    "densenet121": convnets.densenet121,
    "whisper_tiny_encoder": transformers.whisper_tiny_encoder,
    "minilm_4x77": partial(transformers.minilm, batch=4, length=77),
    "resnet18_batch4": partial(convnets.resnet18, batch=4),
}
MODELS = HEADLINE | OTHER_FAMILIES
GROUPS = {"headline": list(HEADLINE), "other_families": list(OTHER_FAMILIES)}
