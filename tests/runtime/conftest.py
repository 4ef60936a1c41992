from pathlib import Path

import numpy as np
import pytest

from tests.compiling import HOST, Notebook, packed, source_of
from tests.graphs import Graph
from tunery_common.runtimes import runtime_for
from tunery_compiler.target import Target


@pytest.fixture(scope="session")
def looping(tmp_path_factory):
    """A model whose call lasts as many `rounds` as it is given, and its artifacts by threads."""
    folder, g = tmp_path_factory.mktemp("looping"), Graph()
    x, rounds = g.input("x", [96, 128]), g.input("rounds", [], "int64", values=3)
    weights = g.Identity(g.weights(128, 128))
    body = g.loop_body(lambda _, going, y: [going, g.Tanh(g.MatMul(y, weights))], "float32")
    path = g.save(folder / "m.onnx", g.Loop(rounds, True, x, body=body, output="y"))
    np.savez(folder / "x.npz", **g.values)
    source, runtime = source_of(path, g.values), runtime_for(HOST.named, Path())
    artifacts = {
        n: packed(source, folder / str(n), Notebook(), Target(HOST.hardware, n), runtime)
        for n in (1, 2)
    }
    return path, g.values, artifacts
