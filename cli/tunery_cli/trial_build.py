"""The child process of `tunery doctor`. It fails unless a tiny model builds and verifies."""

import os
import sys
from pathlib import Path

import onnx
import onnx.parser

from tunery_compiler import RecordFile, apply_history_best, build, import_model
from tunery_formats.confinement import Confinement, confine
from tunery_formats.installed import importable

_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
tiny (float[4, 4] x) => (float[4, 4] y) {
    product = MatMul(x, x)
    y = Tanh(product)
}
"""

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    os.environ["TUNERY_LOCK_DIR"] = str(folder)  # It times nothing, so it need not wait its turn.
    confine(Confinement(folder, software=list(importable()), lock_dir=folder))
    onnx.save(onnx.parser.parse_model(_MODEL), folder / "tiny.onnx")
    model = import_model(folder / "tiny.onnx")
    build(model, apply_history_best(model, RecordFile(folder / "records")), folder)
