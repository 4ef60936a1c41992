"""Small ONNX models, built in code."""

import math

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from tunery_compiler.verification.comparison import compare


class Graph:
    """`graph.Relu(x)` adds a node. Arrays among its inputs become initializers."""

    def __init__(self, opset=17, seed=0):
        self.opset = opset
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers = [], [], []
        self.values = {}
        self._enclosing = 0  # Nodes in other graphs than the one being written.

    def input(self, name, shape, dtype="float32", declared=None, values=None):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(name, kind, declared or shape))
        drawn = self.random.standard_normal(shape) if values is None else values
        self.values[name] = np.asarray(drawn, dtype).reshape(shape)
        return name

    def weights(self, *shape):
        scale = 1 / math.sqrt(math.prod(shape[1:]))
        return np.asarray(self.random.normal(0, scale, shape), np.float32)

    def batch_norm(self, x, channels):
        gain, variance = self.random.uniform(0.5, 2, (2, channels)).astype(np.float32)
        shift, mean = self.weights(channels), self.weights(channels)
        return self.BatchNormalization(x, gain, shift, mean, variance)

    def __getattr__(self, op_type):
        def add(*inputs, name=None, output=None, outputs=1, **attributes):
            name = name or f"{op_type}{self._count()}"
            results = [output or name] if outputs == 1 else [f"{name}.{n}" for n in range(outputs)]
            names = [self._named(value) for value in inputs]
            self.nodes.append(helper.make_node(op_type, names, results, name, **attributes))
            return results[0] if outputs == 1 else results

        return add

    def _named(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.initializers.append(numpy_helper.from_array(array, f"w{len(self.initializers)}"))
        return self.initializers[-1].name

    def body(self, function, *inputs, shapes=()):
        """A subgraph. `function` takes the names of its inputs, which are given as types."""
        outer, self.nodes = self.nodes, []
        self._enclosing += len(outer)
        names = [f"body{self._count()}.{n}" for n in range(len(inputs))]
        results = [self.Identity(result) for result in function(*names)]
        kinds = [helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in inputs]
        declared = map(helper.make_tensor_value_info, names, kinds, [*shapes, *[None] * len(names)])
        outputs = [onnx.ValueInfoProto(name=name) for name in results]
        inner, self.nodes = self.nodes, outer
        self._enclosing += len(inner) - len(outer)
        return helper.make_graph(inner, "body", list(declared), outputs)

    def loop_body(self, function, *carried, counter=()):
        return self.body(function, "int64", "bool", *carried, shapes=[counter, ()])

    def _count(self):
        return self._enclosing + len(self.nodes)

    def model(self, *outputs):
        graph = helper.make_graph(self.nodes, "test", self.inputs, [], self.initializers)
        domains = sorted({node.domain for node in self.nodes} - {""})
        opsets = [
            helper.make_opsetid("", self.opset),
            *(helper.make_opsetid(d, 1) for d in domains),
        ]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
        inferred = onnx.shape_inference.infer_shapes(model).graph
        kinds = {v.name: v.type.tensor_type.elem_type for v in (*inferred.value_info, *self.inputs)}
        model.graph.output.extend(
            helper.make_tensor_value_info(name, kinds.get(name) or onnx.TensorProto.FLOAT, None)
            for name in outputs
        )
        return model

    def save(self, path, *outputs):
        onnx.save(self.model(*outputs), path)
        return path


def small_cnn(path, seed=0, batch=1):
    """A convolution, a residual block and a classifier. Returns the file and inputs for it."""
    graph = Graph(seed=seed)
    x = graph.input("image", [1, 3, 12, 12], declared=[batch, 3, 12, 12])
    x = graph.Relu(graph.batch_norm(graph.Conv(x, graph.weights(16, 3, 3, 3), pads=[1] * 4), 16))
    x = graph.Relu(graph.Add(graph.Conv(x, graph.weights(16, 16, 3, 3), pads=[1] * 4), x))
    x = graph.Flatten(graph.GlobalAveragePool(x))
    logits = graph.Gemm(x, graph.weights(10, 16), graph.weights(10), transB=1, output="logits")
    return graph.save(path, logits), graph.values


SMALL_CNN_KERNELS = 4


def run_onnxruntime(path, inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))


def assert_matches_onnxruntime(outputs, path, inputs):
    expected = run_onnxruntime(path, inputs)
    assert list(outputs) == list(expected)
    mismatch = compare(outputs, expected).mismatch
    assert mismatch is None, mismatch
