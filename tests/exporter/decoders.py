"""Exports decoders with their caches: by both of PyTorch's exporters, and ONNX Runtime's builder.

It runs in an environment of its own: see `make decoders`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers as hf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class WithCache(torch.nn.Module):
    """Takes and gives its cache as plain tensors."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        cache = hf.DynamicCache()
        for layer, pair in enumerate(zip(past[::2], past[1::2], strict=True)):
            cache.update(*pair, layer)
        logits = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=cache,
            use_cache=True,
        ).logits
        return logits, *(tensor for each in cache.layers for tensor in (each.keys, each.values))


def export(model, folder, dynamo):
    tokens, mask = torch.randint(100, (2, 8)), torch.ones(2, 8, dtype=torch.int64)
    with torch.no_grad():
        layers = model(tokens[:, :5], use_cache=True).past_key_values.layers
    past = [tensor.clone() for each in layers for tensor in (each.keys, each.values)]
    parts = [f"{n}.{part}" for n in range(len(layers)) for part in ("key", "value")]
    axes = {
        "input_ids": {0: "batch_size", 1: "sequence_length"},
        "attention_mask": {0: "batch_size", 1: "total_sequence_length"},
        "position_ids": {0: "batch_size", 1: "sequence_length"},
    } | {f"past_key_values.{part}": {0: "batch_size", 2: "past_sequence_length"} for part in parts}
    each = list(axes.values())
    options = {"dynamic_shapes": (*each[:3], tuple(each[3:]))} if dynamo else {"dynamic_axes": axes}
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        WithCache(model).eval(),
        (tokens[:, 5:].clone(), mask, torch.arange(5, 8).repeat(2, 1), *past),
        folder / "model.onnx",
        input_names=list(axes),
        output_names=["logits", *(f"present.{part}" for part in parts)],
        dynamo=dynamo,
        **options,
    )


def pretrained(name):
    return hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


def seeded_neox():
    """Pythia-70M's architecture, which rotates only a part of each head."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "vocab_size": 50304}
    config = hf.GPTNeoXConfig(num_hidden_layers=6, num_attention_heads=8, **sizes)
    return hf.GPTNeoXForCausalLM(config).eval()


def build(precision, folder):
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOL, "-e", "cpu"]
    with tempfile.TemporaryDirectory() as cache:
        options = ["-p", precision, "-o", folder, "-c", cache, "--extra_options", "hf_token=false"]
        subprocess.run([*builder, *options], check=True, capture_output=True)


RECIPES = {
    "smollm2_dynamo": lambda folder: export(pretrained(SMOL), folder, dynamo=True),
    "smollm2_builder": lambda folder: build("fp32", folder),
    "smollm2_int4": lambda folder: build("int4", folder),
    "gpt2_torchscript": lambda folder: export(pretrained("openai-community/gpt2"), folder, False),
    "neox_dynamo": lambda folder: export(seeded_neox(), folder, dynamo=True),
}

if __name__ == "__main__":
    for name, recipe in RECIPES.items():
        if not (destination := Path(sys.argv[1], name) / "model.onnx").exists():
            recipe(destination.parent)
