"""Transformers."""

import math
from pathlib import Path

import numpy as np

from benchmarks.models.writer import INPUT, BenchmarkModel, Writer, download, published_weights
from tunery.arrays import Array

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


def distilgpt2(folder: Path) -> Path:
    """The last hidden state of distilbert/distilgpt2 (Apache-2.0), for any batch and length."""
    net, width = Writer(published_weights("distilbert/distilgpt2")), 768

    def linear(x: str, depth: int, columns: int, at: str) -> str:
        product = net.node("MatMul", x, net.parameter(at, "weight", depth, columns))
        return net.node("Add", product, net.parameter(at, "bias", columns))

    def heads(x: str, *order: int) -> str:
        return net.transpose(net.reshape(x, batch, length, -1, _HEAD_WIDTH), *order)

    def tanh_gelu(x: str) -> str:
        cube = net.node("Mul", net.node("Pow", x, net.constant(3.0)), net.constant(0.044715))
        y = net.node("Mul", net.node("Add", x, cube), net.constant(math.sqrt(2 / math.pi)))
        y = net.node("Add", net.node("Tanh", y), net.constant(1.0))
        return net.node("Mul", net.node("Mul", x, net.constant(0.5)), y)

    batch, length = net.size(INPUT, 0), net.size(INPUT, 1)
    positions = net.node("Range", net.constant(0), length, net.constant(1))
    is_later = net.node("Greater", positions, net.node("Unsqueeze", positions, net.constant([1])))
    mask = net.node("Where", is_later, net.constant(-math.inf), net.constant(0.0))
    words = net.node("Gather", net.parameter("transformer.wte", "weight", 50257, width), INPUT)
    places = net.node("Gather", net.parameter("transformer.wpe", "weight", 1024, width), positions)
    x = net.node("Add", words, places)
    for layer in range(6):
        at = f"transformer.h.{layer}"
        y = linear(net.layer_norm(x, width, at=f"{at}.ln_1"), width, 3 * width, f"{at}.attn.c_attn")
        queries, keys, values = net.split(y, 3, axis=2)
        y = net.node("MatMul", heads(queries, 0, 2, 1, 3), heads(keys, 0, 2, 3, 1))
        y = net.node("Add", net.node("Mul", y, net.constant(_HEAD_WIDTH**-0.5)), mask)
        y = net.node("MatMul", net.node("Softmax", y, axis=-1), heads(values, 0, 2, 1, 3))
        y = net.reshape(net.transpose(y, 0, 2, 1, 3), batch, length, width)
        x = net.node("Add", linear(y, width, width, f"{at}.attn.c_proj"), x)
        y = linear(net.layer_norm(x, width, at=f"{at}.ln_2"), width, 4 * width, f"{at}.mlp.c_fc")
        x = net.node("Add", x, linear(tanh_gelu(y), 4 * width, width, f"{at}.mlp.c_proj"))
    x = net.layer_norm(x, width, at="transformer.ln_f")
    return net.write(x, ("batch", "length"), folder / "distilgpt2.onnx", np.int64)


def tokens(batch: int, length: int) -> Array:
    return np.random.default_rng(1).integers(1000, 30000, (batch, length))


def texts(*lengths: int) -> dict[str, Array]:
    """A BERT's inputs for a batch of texts, padded to the longest."""
    ids = tokens(len(lengths), max(lengths))
    mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
    return {
        "input_ids": ids,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros_like(ids),
    }


def minilm(folder: Path, batch: int = 1, length: int = 128) -> BenchmarkModel:
    """Xenova/all-MiniLM-L6-v2 as published (Apache-2.0). Texts after the first are padded."""
    inputs = texts(*map(math.ceil, np.linspace(length, length // 2, batch)))
    return BenchmarkModel(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs)
