"""Builds a model with its default kernels, in this process."""

from pathlib import Path

from benchmarks.models.writer import BenchmarkModel
from tunery_compiler import apply_history_best, build, import_model
from tunery_compiler.tuning.records.local_stores import RecordFile


def untuned_artifact(model: BenchmarkModel, threads: int, folder: Path) -> Path:
    shapes = {name: list(array.shape) for name, array in model.inputs.items()}
    imported, out = import_model(model.path, shapes=shapes, threads=threads), folder / "untuned"
    build(imported, apply_history_best(imported, RecordFile(folder / "no records")), out)
    return out
