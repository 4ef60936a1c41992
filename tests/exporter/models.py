"""Exports pretrained models with both of PyTorch's exporters, each beside inputs for it.

It runs in an environment of its own: see `make pytorch-models`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers as hf


class Outputs(torch.nn.Module):
    """A model that takes its inputs in order, and gives only the named outputs."""

    def __init__(self, model, inputs, outputs, **settings):
        super().__init__()
        self.model, self.inputs, self.outputs, self.settings = model, inputs, outputs, settings

    def forward(self, *values):
        results = self.model(**dict(zip(self.inputs, values, strict=True)), **self.settings)
        return tuple(results[name] for name in self.outputs)


def tokens(length):
    return torch.randint(1000, 20000, (1, length))


def padding_mask(length):
    return (torch.arange(length) < length - 5).long()[None]


def bert():
    model = hf.BertModel.from_pretrained("google-bert/bert-base-uncased")
    inputs = {"input_ids": tokens(128), "attention_mask": padding_mask(128)}
    return Outputs(model, inputs, ["last_hidden_state", "pooler_output"])


def gpt2():
    model = hf.GPT2LMHeadModel.from_pretrained("openai-community/gpt2")
    inputs = {"input_ids": tokens(64), "attention_mask": padding_mask(64)}
    return Outputs(model, inputs, ["logits"], use_cache=False)


def t5():
    # PyTorch's default exporter fails on T5's other attention.
    return hf.T5Model.from_pretrained("google-t5/t5-small", attn_implementation="eager")


def t5_encoder():
    inputs = {"input_ids": tokens(128), "attention_mask": padding_mask(128)}
    return Outputs(t5().encoder, inputs, ["last_hidden_state"])


def t5_decoder():
    inputs = {
        "input_ids": tokens(32),
        "encoder_hidden_states": torch.randn(1, 128, 512) * 0.2,
        "encoder_attention_mask": padding_mask(128),
    }
    return Outputs(t5().decoder, inputs, ["last_hidden_state"], use_cache=False)


def whisper_encoder():
    model = hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return Outputs(model, {"input_features": torch.randn(1, 80, 3000) * 0.5}, ["last_hidden_state"])


def whisper_decoder():
    model = hf.WhisperModel.from_pretrained("openai/whisper-tiny").decoder
    inputs = {
        "input_ids": tokens(32),
        "attention_mask": padding_mask(32),
        "encoder_hidden_states": torch.randn(1, 1500, 384),
    }
    return Outputs(model, inputs, ["last_hidden_state"], use_cache=False)


def detr():
    model = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return Outputs(model, {"pixel_values": torch.randn(1, 3, 320, 320)}, ["logits", "pred_boxes"])


def wav2vec2():
    model = hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return Outputs(model, {"input_values": torch.randn(1, 32000)}, ["logits"])


MODELS = [bert, gpt2, t5_encoder, t5_decoder, whisper_encoder, whisper_decoder, detr, wav2vec2]
_FIXED_AXES = {"input_features": (1, 2), "pixel_values": (1,), "encoder_hidden_states": (2,)}


def export(model, folder, dynamo):
    """With open sizes, as for serving. Those exports compute their shapes at run time."""
    folder.mkdir(parents=True, exist_ok=True)
    axes = {
        name: [axis for axis in range(value.ndim) if axis not in _FIXED_AXES.get(name, ())]
        for name, value in model.inputs.items()
    }
    if dynamo:
        open_sizes = tuple(dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes.values())
        options = {"dynamic_shapes": (open_sizes,)}
    else:
        options = {"dynamic_axes": {n: {a: f"{n}_{a}" for a in each} for n, each in axes.items()}}
    # A batch of one would be taken for a fixed size.
    examples = tuple(torch.cat([value, value]) for value in model.inputs.values())
    names = {"input_names": list(model.inputs), "output_names": model.outputs}
    torch.onnx.export(model, examples, folder / "model.onnx", dynamo=dynamo, **names, **options)
    np.savez(folder / "inputs.npz", **{name: v.numpy() for name, v in model.inputs.items()})


if __name__ == "__main__":
    for recipe in MODELS:
        for exporter in ("dynamo", "torchscript"):
            destination = Path(sys.argv[1], f"{recipe.__name__}_{exporter}")
            if not (destination / "inputs.npz").exists():
                torch.manual_seed(0)
                export(recipe().eval(), destination, dynamo=exporter == "dynamo")
