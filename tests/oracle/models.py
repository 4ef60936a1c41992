"""Recurrent networks, Module checkpoints, and the forms that their files come in."""

import json
import struct
from pathlib import Path

import mxnet as mx
from mxnet import gluon, sym

from tests.oracle.cases import writing
from tests.oracle.classic import classic


def gluon_recurrent(case):
    network = gluon.nn.HybridSequential()
    network.add(
        gluon.nn.Embedding(30, 6),
        gluon.rnn.LSTM(7, 2, "NTC", dropout=0.2, bidirectional=True, input_size=6),
        gluon.rnn.GRU(5, layout="NTC", bidirectional=True, input_size=14),
        gluon.rnn.RNN(6, layout="NTC", input_size=10),
        gluon.nn.Dense(4, flatten=False),
    )
    case.whole(0, 30, 3, 8, name="data")
    case.export(network)


def fused_rnn(case):
    x, outputs = case.normal(4, 3, 5), []
    for mode in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for depth, more in ((1, {}), (2, {"bidirectional": True, "state_outputs": True})):
            names = ("state", "state_cell") if mode == "lstm" else ("state",)
            states = {name: case.normal(depth * depth, 3, 6) for name in names}
            outputs.append(sym.RNN(x, mode=mode, state_size=6, num_layers=depth, **states, **more))
    case.save(sym.Group(outputs))


def projected_lstm(case):
    x, states = case.normal(4, 3, 5), [case.normal(4, 3, size) for size in (2, 6)]
    sizes = {"state_size": 6, "projection_size": 2, "num_layers": 2}
    settings = {"mode": "lstm", "bidirectional": True, "state_outputs": True}
    case.save(sym.RNN(x, state=states[0], state_cell=states[1], **sizes, **settings))


def unrolled_cells(case):
    """The language model of MXNet's bucketing Module, for one bucket."""
    cells = mx.rnn.SequentialRNNCell()
    cells.add(mx.rnn.LSTMCell(8))
    cells.add(mx.rnn.GRUCell(8))
    words = sym.Embedding(case.whole(0, 20, 2, 3, name="data"), input_dim=20, output_dim=6)
    outputs, _ = cells.unroll(3, words, merge_outputs=True)
    scores = sym.FullyConnected(sym.reshape(outputs, shape=(-1, 8)), num_hidden=20)
    labels = sym.reshape(sym.var("softmax_label"), shape=(-1,))
    case.inputs["softmax_label"] = case.inputs["data"]
    case.save(sym.SoftmaxOutput(scores, labels, name="softmax"))
    del case.inputs["softmax_label"]


def module(case):
    case.save(classic(case))


def float16(case):
    """MXNet's CPU build has no products of this type."""
    network = gluon.nn.HybridSequential()
    network.add(gluon.nn.BatchNorm(), gluon.nn.PReLU(), gluon.nn.AvgPool2D())
    network.cast("float16")
    case.given(case.random.standard_normal((1, 3, 6, 6)), "float16", "data")
    case.export(network)


def sparse_weights(case):
    hidden = sym.Embedding(case.whole(0, 9, 4, name="data"), input_dim=9, output_dim=6, name="rows")
    case.save(sym.FullyConnected(hidden, num_hidden=5, name="dense"))
    path = f"{case.prefix}-0000.params"
    arrays = mx.nd.load(path)
    arrays["arg:rows_weight"][2:4] = 0
    for name, storage in [("arg:rows_weight", "row_sparse"), ("arg:dense_weight", "csr")]:
        arrays[name] = arrays[name].tostype(storage)
    mx.nd.save(path, arrays)
    case.record()


def numpy_shapes(case):
    """The newest layout of arrays, which only MXNet's NumPy mode writes."""
    module(case)
    path = f"{case.prefix}-0000.params"
    arrays = mx.nd.load(path)
    with mx.np_shape(True):
        mx.nd.save(path, arrays | {"arg:unused": mx.nd.ones(())})


def version_0_8(case):
    """No such MXNet can be installed, so the files are rewritten, and 1.9.1 reads them back."""
    module(case)
    graph = Path(f"{case.prefix}-symbol.json")
    document = json.loads(graph.read_text())
    kept = [n for n, node in enumerate(document["nodes"]) if "_moving_" not in node["name"]]

    def entries(old):
        return [[kept.index(node), output] for node, output, _ in old if node in kept]

    nodes = [
        {
            "op": node["op"],
            "param": node.get("attrs", {}) if node["op"] != "null" else {},
            "name": node["name"],
            "inputs": entries(node["inputs"]),
            "backward_source_id": -1,
        }
        for node in map(document["nodes"].__getitem__, kept)
    ]
    variables = [n for n, node in enumerate(nodes) if node["op"] == "null"]
    heads = entries(document["heads"])
    graph.write_text(json.dumps({"nodes": nodes, "arg_nodes": variables, "heads": heads}))

    weights = Path(f"{case.prefix}-0000.params")
    arrays = mx.nd.load(str(weights))
    count, on_cpu_as_float32 = struct.pack("<Q", len(arrays)), struct.pack("<3i", 1, 0, 0)
    parts = [weights.read_bytes()[:16], count]
    for array in arrays.values():
        sizes = struct.pack(f"<{array.ndim + 1}I", array.ndim, *array.shape)
        parts += [sizes, on_cpu_as_float32, array.asnumpy().tobytes()]
    parts += [count, *(struct.pack("<Q", len(name)) + name.encode() for name in arrays)]
    weights.write_bytes(b"".join(parts))
    case.record()


if __name__ == "__main__":
    for write in (
        *(gluon_recurrent, fused_rnn, projected_lstm, unrolled_cells, module, float16),
        *(sparse_weights, numpy_shapes, version_0_8),
    ):
        with writing(write.__name__) as case:
            write(case)
