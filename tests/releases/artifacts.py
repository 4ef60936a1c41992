"""Stores artifacts that a commit's compiler builds, which between them use all of the VM.

python -m tests.releases.artifacts COMMIT
"""

import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np

from tests.graphs import Graph, run_onnxruntime
from tests.repository import CHECKOUT

FOLDER = Path(__file__).with_name("programs")
BUILD = """
import sys
from pathlib import Path
from tunery_compiler import RecordFile, apply_history_best, build, import_model

for path in Path(sys.argv[1]).glob("*/model.onnx"):
    samples = path.with_name("0.x.npz")
    model = import_model(path, target="x86-64-v3", threads=2, sample_inputs=samples)
    build(model, apply_history_best(model, RecordFile(path.with_name("none"))), path.parent / "out")
"""


def filtered(g):
    x = g.input("x", [200, 16])
    kept = g.Compress(x, g.Greater(g.Gather(x, 0, axis=1), g.input("least", [], values=0)), axis=0)
    reshaped = g.Reshape(x, g.input("shape", [2], "int64", values=[50, 64]))
    outputs = g.Relu(g.MatMul(kept, g.weights(16, 24))), kept, g.Neg(reshaped), g.Identity(x)
    return outputs, [{"least": 9}, {"least": -9, "shape": [1, 3200]}]


def looping(g):
    x, rounds = g.input("x", [4, 16]), g.input("rounds", [], "int64", values=3)

    def step(number, going, y):
        then, otherwise = g.body(lambda: [g.Tanh(y)]), g.body(lambda: [g.Add(y, x)])
        new = g.If(g.Less(number, 2), then_branch=then, else_branch=otherwise)
        return [going, new, g.ReduceMax(new, axes=[1])]

    outputs = g.Loop(rounds, True, x, body=g.loop_body(step, "float32"), outputs=2)
    return outputs, [{"rounds": 1}, {"rounds": 40}]


def threaded(g):
    x = g.Relu(g.Conv(g.input("x", [1, 16, 24, 24]), g.weights(16, 16, 3, 3), pads=[1] * 4))
    return [g.Softmax(g.MaxPool(x, kernel_shape=[4, 4], strides=[4, 4]))], []


def write_case(make, folder):
    folder.mkdir()
    outputs, changes = make(g := Graph())
    path = g.save(folder / "model.onnx", *outputs)
    for number, change in enumerate([{}, *changes]):
        inputs = g.values | {name: np.array(v, g.values[name].dtype) for name, v in change.items()}
        np.savez(folder / f"{number}.x.npz", **inputs)
        np.savez(folder / f"{number}.y.npz", **run_onnxruntime(path, inputs))


def main(commit):
    with tempfile.TemporaryDirectory() as code, tempfile.TemporaryDirectory() as cases:
        files = subprocess.check_output(["git", "archive", commit], cwd=CHECKOUT)
        subprocess.run(["tar", "-x", "-C", code], input=files, check=True)
        for make in (filtered, looping, threaded):
            write_case(make, Path(cases, make.__name__))
        packages = {"PYTHONPATH": os.pathsep.join(map(str, Path(code).iterdir()))}
        command = [sys.executable, "-c", BUILD, cases]
        subprocess.run(command, cwd=code, env=os.environ | packages, check=True)
        FOLDER.mkdir(exist_ok=True)
        with tarfile.open(FOLDER / f"{commit}.tar.xz", "x:xz") as archive:
            archive.add(cases, ".")


if __name__ == "__main__":
    main(sys.argv[1])
