"""Models with open sizes, for the tests of verifying and running them."""

from tests.graphs import Graph
from tunery.documents import InputTensor, OpenSize
from tunery_compiler.frontend.source import Source

BATCH, LENGTH = OpenSize(name="batch", typical=1), OpenSize(name="length", typical=16)


def sized_source(path, inputs, samples=None, **shapes):
    """An input that `shapes` leaves out has the shape of its array."""
    specs = [
        InputTensor(name=name, dtype=array.dtype.name, shape=shapes.get(name, array.shape))
        for name, array in inputs.items()
    ]
    return Source(path, [specs], **samples or {})


def text_model(path):
    """It has 50 tokens and 64 positions."""
    g = Graph()
    ids = g.input("ids", [2, 5], "int64", declared=["batch", "length"], values=range(10))
    mask = g.input("mask", [2, 5], "int64", declared=["batch", "length"], values=[1] * 10)
    positions = g.Gather(g.weights(64, 8), g.Range(0, g.Gather(g.Shape(ids), 1), 1))
    x = g.Add(g.Gather(g.weights(50, 8), ids), positions)
    return g.save(path, g.Mul(x, g.Unsqueeze(g.Cast(mask, to=1), [2]), output="y")), g.values
