"""The models that real MXNet wrote. `make mxnet-fixtures` writes them again."""

import atexit
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.compiling import source_of
from tests.graphs import run_onnxruntime
from tests.tar_files import untar
from tunery.arrays import read_npz
from tunery_compiler.frontend.source import as_onnx


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def symbol(self):
        return self.folder / "model-symbol.json"

    @property
    def params(self):
        return self.folder / "model-0000.params"

    @property
    def samples(self):
        names = {"sample_inputs": "inputs.npz", "sample_outputs": "expected.npz"}
        return {role: self.folder / name for role, name in names.items()}

    @property
    def inputs(self):
        return read_npz(self.samples["sample_inputs"])

    @property
    def expected(self):
        return read_npz(self.samples["sample_outputs"])


def run_conversion(symbol, params, inputs):
    with as_onnx(source_of(symbol, inputs, params=params)) as source:
        return run_onnxruntime(source.model, inputs)


def _unpacked():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    untar(Path(__file__).with_name("cases.tar.xz"), folder)
    return folder


def _cases_in(folder):
    return {path.parent.name: Case(path.parent) for path in sorted(Path(folder).glob("*/*.params"))}


CASES = _cases_in(_unpacked())
# Other folders of the same layout can be run through the comparisons.
COMPARED = _cases_in(os.environ["MXNET_CASES"]) if "MXNET_CASES" in os.environ else CASES
