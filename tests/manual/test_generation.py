"""The manual's generation loop, on a decoder in 4 bits that is compiled with no flags."""

import json

import numpy as np
import onnxruntime

from tests.decoder_graphs import DEPTH, SHARED, built_decoder
from tests.documents import adapted, example


def test_a_decoder_generates_what_onnx_runtime_would(shell, tmp_path):
    _, inputs = built_decoder(shell.model, layers=1)

    shell.run(adapted(example("decoders.md#generating"), {"-o out": "-o out --trials 0"}))
    tokens = json.loads(shell.python(example("decoders.md#generating", 2)))

    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["verification"]["status"] == "passed"
    whole = {name: np.zeros((1, SHARED, 0, DEPTH), np.float32) for name in inputs}
    whole |= {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, 24), np.int64)}
    (logits,) = onnxruntime.InferenceSession(shell.model).run(["logits"], whole)
    assert logits[0, 3:-1].argmax(-1).tolist() == tokens[4:] and len(set(tokens[4:])) > 2
