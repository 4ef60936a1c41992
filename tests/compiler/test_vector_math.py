import numpy as np
import pytest
from scipy import special

import tunery
from tests.compiling import unverified
from tests.graphs import Graph

EDGES = [0, 1e-40, 1e-30, 1e-8, 0.3, 0.7, 20, 87, 88.5, 89, 1e4, 9e6, 1e9, 3e38, np.inf, np.nan]
TRUTH = {
    "Exp": np.exp,
    "Erf": special.erf,
    "Tanh": np.tanh,
    "Sigmoid": special.expit,
    "Log": np.log,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Sin": np.sin,
    "Cos": np.cos,
}


@pytest.mark.parametrize("length", [4096, 4099], ids=["vectors", "odd"])
@pytest.mark.parametrize("op_type", TRUTH)
def test_functions_are_accurate_everywhere_without_libm(op_type, length, tmp_path):
    edges = np.array([*EDGES, *(-x for x in EDGES)])
    x = np.concatenate([edges, np.linspace(-10, 10, length - len(edges))]).astype(np.float32)
    graph = Graph()
    path = graph.save(tmp_path / "m.onnx", getattr(graph, op_type)(graph.input("x", [length])))
    artifact = unverified(path, graph.values, tmp_path / "out")

    (actual,) = tunery.load(artifact).run({"x": x}).values()

    with np.errstate(all="ignore"):
        expected = TRUTH[op_type](x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-38)
    library = (artifact / "model.so").read_bytes()
    assert not any(f"\0{f}f\0".encode() in library for f in ("exp", "erf", "tanh", "log", "log1p"))
