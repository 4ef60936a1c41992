"""An unverified artifact whose named sizes stay open, to be run at any of them."""

import json

import numpy as np

import tunery
from tests.compiling import open_source, operators, unverified_source
from tests.graphs import assert_matches_onnxruntime


class Built:
    def __init__(self, graph, outputs, folder, threads=1):
        self.path, self.random = graph.save(folder / "m.onnx", *outputs), graph.random
        unverified_source(open_source(self.path, graph.values), folder / "out", threads)
        self.model = tunery.load(folder / "out")
        self.calls = json.loads((folder / "out/graph.json").read_text())["variants"][0]["calls"]
        self.kernels = [name for name in operators(self.calls) if name]

    def inputs(self, **shapes):
        return {name: self.random.standard_normal(n, np.float32) for name, n in shapes.items()}

    def check(self, **shapes):
        inputs = self.inputs(**shapes)
        assert_matches_onnxruntime(self.model.run(inputs), self.path, inputs)
