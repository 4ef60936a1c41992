"""The child process of `tunery doctor`. It fails unless a tiny model builds and verifies."""

import tempfile
from pathlib import Path

import onnx
import onnx.parser

from tunery_compiler import RecordFile, apply_history_best, build, import_model

_MODEL = """
<ir_version: 8, opset_import: ["": 17]>
tiny (float[4, 4] x) => (float[4, 4] y) {
    product = MatMul(x, x)
    y = Tanh(product)
}
"""

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="tunery-") as folder:
        onnx.save(onnx.parser.parse_model(_MODEL), Path(folder, "tiny.onnx"))
        model = import_model(Path(folder, "tiny.onnx"))
        build(model, apply_history_best(model, RecordFile(Path(folder, "records"))), folder)
