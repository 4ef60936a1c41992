"""ONNX's own node tests, compiled with all their inputs left to run time.

The artifact is written without a job's verification, so that nothing stands between a wrong
converter and the comparison here.
"""

import functools
import json
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx.backend.test.case.node import collect_testcases

import tunery
from tests.compiling import unverified
from tunery_compiler.frontend.randomness import is_random
from tunery_compiler.verification.comparison import compare
from tunery_formats.model_files import read_in_place
from tunery_formats.onnx_files import DTYPES

# "close" is within Tunery's tolerance, but not within the test's own.
PASSED, CLOSE, REFUSED, WRONG = "passed", "close", "refused", "wrong"
RANDOM = "random"  # It has the right types and shapes. The test expects NumPy's own draws.
# The tests that do not pass, but for those whose inputs or outputs NumPy cannot hold.
KNOWN_FILE = Path(__file__).with_name("not_passed.json")
KNOWN = json.loads(KNOWN_FILE.read_text())


@dataclass
class NodeTest:
    name: str
    model: bytes
    inputs: dict
    expected: dict
    rtol: float
    atol: float

    @functools.cached_property
    def operator(self):
        """Empty where a test spells its operator out."""
        nodes = onnx.ModelProto.FromString(self.model).graph.node
        return nodes[0].op_type if len(nodes) == 1 and "expanded" not in self.name else ""

    @functools.cached_property
    def has_plain_types(self):
        graph = onnx.ModelProto.FromString(self.model).graph
        return all(v.type.tensor_type.elem_type in DTYPES for v in (*graph.input, *graph.output))

    @property
    def is_random(self):
        return any(map(is_random, ir.from_proto(onnx.ModelProto.FromString(self.model)).graph))

    @property
    def known_verdict(self):
        return KNOWN.get(self.name, PASSED) if self.has_plain_types else REFUSED

    def mismatch(self, outputs):
        """By the test's own tolerances, element by element."""
        for name, expected in self.expected.items():
            actual = outputs[name]
            if expected.dtype.kind in "OU":
                is_close = np.array_equal(actual, expected)
            elif (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
                return (
                    f"{name} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
                )
            elif expected.dtype.kind == "f":
                is_close = np.allclose(actual, expected, self.rtol, self.atol, equal_nan=True)
            else:
                is_close = np.array_equal(actual, expected)
            if not is_close:
                return f"{name} is {actual.ravel()[:12]}, not {expected.ravel()[:12]}"
        return None

    def passes_on_onnxruntime(self):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        try:
            outputs = onnxruntime.InferenceSession(self.model, options).run(None, self.inputs)
        except Exception:
            return False
        return self.mismatch(dict(zip(self.expected, outputs, strict=True))) is None

    def compile(self, folder):
        path = Path(folder, "model.onnx")
        path.write_bytes(self.model)
        read_in_place(path, None)
        return tunery.load(unverified(path, self.inputs, Path(folder, "out")))

    def outcome(self):
        """One of the verdicts, and the reason."""
        try:
            with tempfile.TemporaryDirectory() as folder:
                outputs = self.compile(folder).run(self.inputs)
        except tunery.InputError as error:
            return REFUSED, error.message
        if not (mismatch := self.mismatch(outputs)):
            return PASSED, ""
        kinds = [
            {n: (a.dtype, a.shape) for n, a in each.items()} for each in (outputs, self.expected)
        ]
        if kinds[0] == kinds[1] and self.is_random:
            return RANDOM, mismatch
        return WRONG if compare(outputs, self.expected).mismatch else CLOSE, mismatch


def _arrays(values, data):
    arrays = (onnx.numpy_helper.to_array(d) if isinstance(d, onnx.TensorProto) else d for d in data)
    return {value.name: np.asarray(array) for value, array in zip(values, arrays, strict=True)}


@functools.cache
def node_tests():
    """Those whose inputs and outputs are tensors, by name."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    found = {}
    for case in cases:
        graph, (inputs, outputs) = case.model.graph, case.data_sets[0]
        if all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
            arrays = _arrays(graph.input, inputs), _arrays(graph.output, outputs)
            model = case.model.SerializeToString()
            found[case.name] = NodeTest(case.name, model, *arrays, case.rtol, case.atol)
    return found
