"""Builds a model's untuned artifact with the compiler of an earlier commit."""

import json
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.models.writer import BenchmarkModel

_PACKAGES = ("sdk", "common", "formats", "compiler")
# Only the library's public names, which every release has.
_PROGRAM = """
import json, sys
from tunery_compiler import RecordFile, apply_history_best, build, import_model
path, shapes, threads, out = sys.argv[1:]
model = import_model(path, shapes=json.loads(shapes), threads=int(threads))
build(model, apply_history_best(model, RecordFile(out + ".jsonl")), out)
"""


def earlier_artifact(commit: str, model: BenchmarkModel, threads: int, folder: Path) -> Path:
    source, out = folder / "source", folder / "earlier"
    source.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=Path(__file__).parents[1])
    subprocess.run(["tar", "-x", "-C", source], input=archive, check=True)
    shapes = json.dumps({name: array.shape for name, array in model.inputs.items()})
    subprocess.run(
        [sys.executable, "-P", "-c", _PROGRAM, model.path, shapes, str(threads), out],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(str(source / each) for each in _PACKAGES)},
        check=True,
    )
    return out
