"""Races CUDA bundles against PyTorch, on a GPU's host that needs neither Tunery nor TVM.

`export FOLDER` writes the models. `make gpu-bundles` does that, and compiles them.
`race FOLDER` checks and times the bundles that are unpacked there.
"""

import argparse
import importlib.util
import statistics
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import transformers

Run = Callable[[], Any]

# Weights that repeat take as long as any, and compress a hundredfold for the way to the host.
_PERIOD = 1021
_TOLERANCES = {"float32": 1e-3, "float16": 1e-2}
_ROUNDS, _CALLS = 15, 10


class _MiniLM(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes))

    def forward(self, ids: Any) -> Any:
        return self.bert(input_ids=ids).last_hidden_state


MODELS: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "resnet18": (torchvision.models.resnet18, (1, 3, 224, 224)),
    "resnet50": (torchvision.models.resnet50, (1, 3, 224, 224)),
    "resnet50_batch32": (torchvision.models.resnet50, (32, 3, 224, 224)),
    "mobilenet_v2": (torchvision.models.mobilenet_v2, (1, 3, 224, 224)),
    "minilm": (_MiniLM, (1, 128)),
    "vit_b16": (torchvision.models.vit_b_16, (1, 3, 224, 224)),
}


def seeded(name: str) -> tuple[Any, Any]:
    """The model and its input, the same with any version of PyTorch."""
    make, shape = MODELS[name]
    model = make().eval().requires_grad_(False)
    for key, weights in model.named_parameters():
        pattern = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(_PERIOD)
        values = np.resize(pattern.astype("float32"), weights.shape)
        if weights.ndim > 1:
            weights.copy_(torch.from_numpy(values / weights[0].numel() ** 0.5))
        else:
            weights.copy_(torch.from_numpy(values / 10) if key.endswith("bias") else 1)
    draw = np.random.RandomState(0)
    is_text = len(shape) == 2
    return model, draw.randint(0, 30_000, shape) if is_text else np.float32(draw.randn(*shape))


def export(name: str, folder: Path) -> None:
    model, x = seeded(name)
    folder.mkdir(parents=True, exist_ok=True)
    torch.backends.mha.set_fastpath_enabled(False)  # It is one operator, which ONNX lacks.
    names = {"input_names": ["x"], "output_names": ["y"]}
    torch.onnx.export(model, (torch.from_numpy(x),), folder / "model.onnx", dynamo=False, **names)


def eager(model: Any, x: Any) -> Any:
    return model(torch.from_numpy(x).cuda()).cpu().numpy()


def as_cuda_graph(model: Any, x: Any) -> Run:
    given = torch.from_numpy(x).cuda()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = model(given)

    def run() -> Any:
        given.copy_(torch.from_numpy(x))
        graph.replay()
        return result.cpu().numpy()

    return run


def bundled(folder: Path, x: Any) -> Run:
    spec: Any = importlib.util.spec_from_file_location("run", folder / "run.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    model = module.Model()
    return lambda: model.run({"x": x})["y"]


def median_ms(runs: dict[str, Run]) -> dict[str, float]:
    """By turns, so that a change in the machine's speed affects all alike."""
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_ROUNDS):
        for name, run in runs.items():
            for _ in range(_CALLS):
                start = time.perf_counter()
                run()
                times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(each) for name, each in times.items()}


def allow_tf32(is_allowed: bool) -> None:
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = is_allowed


def race(name: str, folder: Path) -> None:
    model, x = seeded(name)
    model = model.cuda()
    torch.backends.cudnn.benchmark = True
    runs: dict[str, Run] = {"PyTorch": partial(eager, model, x)}
    for label, is_tf32 in (("PyTorch, CUDA graph, TF32", True), ("PyTorch, CUDA graph", False)):
        allow_tf32(is_tf32)
        expected = eager(model, x)  # Also picks cuDNN's algorithms, which a capture cannot.
        runs[label] = as_cuda_graph(model, x)

    def error_of(run: Run) -> float:
        return float(np.abs(run() - expected).max() / np.abs(expected).max())

    for precision, tolerance in _TOLERANCES.items():
        if (folder / precision).is_dir():
            run = runs[f"Tunery, {precision}"] = bundled(folder / precision, x)
            if not (error := error_of(run)) <= tolerance:
                raise SystemExit(f"{name} in {precision} is off by {error:.1e}.")
    for label, ms in median_ms(runs).items():
        print(f"{name:<18}{label:<28}{ms:8.3f} ms   error {error_of(runs[label]):.1e}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["export", "race"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    options = parser.parse_args()
    if options.step == "race":
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}.")
    for name in options.models:
        (export if options.step == "export" else race)(name, options.folder / name)


if __name__ == "__main__":
    main()
