"""Transformer encoders."""

import math
from pathlib import Path

import numpy as np

from benchmarks.models.writer import INPUT, BenchmarkModel, Writer, download, published_weights

_HEAD_WIDTH = 64


def encoder(net: Writer, x: str, layers: int, width: int, epsilon: float) -> str:
    """Layers that normalise first, on a batch of one. Their weights have ViT's names."""

    def heads(x: str, at: str, *order: int) -> str:
        projected = net.linear(x, width, width, at)
        return net.transpose(
            net.reshape(projected, 1, -1, width // _HEAD_WIDTH, _HEAD_WIDTH), *order
        )

    for layer in range(layers):
        at = f"vit.encoder.layer.{layer}"
        y = net.layer_norm(x, width, epsilon, f"{at}.layernorm_before")
        queries = heads(y, f"{at}.attention.attention.query", 0, 2, 1, 3)
        keys = heads(y, f"{at}.attention.attention.key", 0, 2, 3, 1)
        values = heads(y, f"{at}.attention.attention.value", 0, 2, 1, 3)
        y = net.node("Div", net.node("MatMul", queries, keys), net.constant(math.sqrt(_HEAD_WIDTH)))
        y = net.node("MatMul", net.node("Softmax", y, axis=-1), values)
        y = net.reshape(net.transpose(y, 0, 2, 1, 3), 1, -1, width)
        x = net.node("Add", net.linear(y, width, width, f"{at}.attention.output.dense"), x)
        y = net.layer_norm(x, width, epsilon, f"{at}.layernorm_after")
        y = net.gelu(net.linear(y, width, 4 * width, f"{at}.intermediate.dense"))
        x = net.node("Add", net.linear(y, 4 * width, width, f"{at}.output.dense"), x)
    return net.layer_norm(x, width, epsilon, "vit.layernorm")


def vit_b16(folder: Path) -> BenchmarkModel:
    """Dosovitskiy et al., 2021, with the weights of google/vit-base-patch16-224 (Apache-2.0)."""
    net, at = Writer(published_weights("google/vit-base-patch16-224")), "vit.embeddings"
    x = net.conv(INPUT, 3, 768, (16, 16), 16, bias=True, at=f"{at}.patch_embeddings.projection")
    x = net.transpose(net.reshape(x, 1, 768, -1), 0, 2, 1)
    x = net.node("Concat", net.parameter(at, "cls_token", 1, 1, 768), x, axis=1)
    x = net.node("Add", x, net.parameter(at, "position_embeddings", 1, 197, 768))
    x = net.node("Gather", encoder(net, x, 12, 768, 1e-12), net.constant(0), axis=1)
    logits = net.linear(x, 768, 1000, "classifier")
    return net.save(logits, (1, 3, 224, 224), folder / "vit_b16.onnx")


def whisper_tiny_encoder(folder: Path) -> BenchmarkModel:
    """Radford et al., 2022: two Conv1d layers, then attention over 1,500 positions."""
    net = Writer()
    x = net.gelu(net.conv(INPUT, 80, 384, (3,), bias=True))
    x = net.gelu(net.conv(x, 384, 384, (3,), 2, bias=True))
    x = net.node("Add", net.transpose(x, 0, 2, 1), net.parameter(None, "positions", 1500, 384))
    return net.save(encoder(net, x, 4, 384, 1e-5), (1, 80, 3000), folder / "whisper.onnx")


def minilm(folder: Path, batch: int = 1, length: int = 128) -> BenchmarkModel:
    """Xenova/all-MiniLM-L6-v2 as published (Apache-2.0). Texts after the first are padded."""
    tokens = np.random.default_rng(1).integers(1000, 30000, (batch, length))
    lengths = np.linspace(length, length // 2, batch)
    inputs = {
        "input_ids": tokens,
        "attention_mask": (np.arange(length) < lengths[:, None]).astype(np.int64),
        "token_type_ids": np.zeros_like(tokens),
    }
    return BenchmarkModel(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs)
