"""Damaged files give a model or an InputError, in bounded memory. FUZZ_ROUNDS runs it longer."""

import contextlib
import json
import math
import os
import random
import shutil
import tracemalloc

import numpy as np
import onnx
import pytest

from tests.compiling import source_of
from tests.graphs import small_cnn
from tests.mxnet_models.cases import CASES
from tests.uploads import read, tarred, written, zipped
from tunery.arrays import describe_arrays, describe_npz, read_npz
from tunery.errors import InputError
from tunery_compiler.frontend.source import as_onnx
from tunery_formats import onnx_without_weights
from tunery_formats.mxnet.operators import OPERATORS

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "150"))
MOST_MEMORY = 2**29

NUMBERS = [0, 1, 2, 3, 7, 255, 2**15, 2**24, 2**31 - 1, 2**32 - 1, 2**63 - 1, 2**64 - 1]
TEXTS = [
    *(str(sign * number) for number in NUMBERS for sign in (1, -1)),
    *(str((number,) * count) for number in (-4, -1, *NUMBERS[:9]) for count in range(5)),
    *("", "None", "True", "False", "nan", "inf", "1e400", "0.5", "(None, 1)", "[", "int8", "é"),
]
VALUES = [None, True, -1, 1.5, 2**70, "", "\ud800", [], {}, [[]], [[0, 9]], {"a": 1}]


def damaged(content, draw):
    data = bytearray(content)
    for _ in range(draw.choice([1, 1, 2, 8])):
        # Most of what is not weights stands near the ends.
        near = draw.randrange(min(len(data), 300) + 1)
        at = draw.choice([near, len(data) - near, draw.randrange(len(data) + 1)])
        number = draw.choice(NUMBERS).to_bytes(8, "little")[: draw.choice([1, 4, 8])]
        new = draw.choice([number, draw.randbytes(1), data[near : near + 30], b""])
        data[at : at + draw.choice([len(new)] * 6 + [0, 5, len(data)])] = new
    return bytes(data)


def rewired(text, draw):
    """One output's part of the graph, as valid JSON that MXNet would not have written."""
    document = json.loads(text)
    nodes, head = document["nodes"], draw.choice(document["heads"])
    document["heads"] = [head]
    for _ in range(draw.choice([1, 1, 2, 3])):
        position = draw.choice([head[0], draw.randrange(head[0] + 1)])
        node = nodes[position]
        attributes = node.setdefault("attrs", {})
        match draw.randrange(10):
            case 0:
                node["op"] = draw.choice(list(OPERATORS))
            case 1:
                node["inputs"] = [[draw.randrange(position + 1), 0]] * draw.randrange(4)
            case 2:
                attributes.pop(draw.choice(["", *attributes]), None)
            case 3:
                victim = draw.choice([node, document])
                victim[draw.choice(list(victim))] = draw.choice(VALUES)
                break
            case _:
                attributes[draw.choice(["axis", *attributes])] = draw.choice(TEXTS)
    return json.dumps(document).encode()


@contextlib.contextmanager
def surviving(folder):
    """The files of a round that fails stay in the test's folder."""
    tracemalloc.start()
    try:
        with contextlib.suppress(InputError):
            yield folder / "round"
        assert tracemalloc.get_traced_memory()[1] < MOST_MEMORY
    finally:
        tracemalloc.stop()
    shutil.rmtree(folder / "round")


def read_and_convert(folder, symbol, params, inputs):
    paths = written(folder, {"m-symbol.json": symbol, "m.params": params})
    if all(spec.name in inputs for spec in read(*paths).inputs):
        with as_onnx(source_of(paths[0], inputs, params=paths[1])):
            pass


@pytest.mark.parametrize("victim", ["symbol", "params", "graph"])
def test_mxnet_files(victim, tmp_path):
    draw = random.Random(0)
    names = ["module", "version_0_8", "version_0_11", "numpy_shapes", "sparse_weights"]
    if victim == "graph":
        names = [name for name in CASES if name.startswith(("operators_", "fused", "projected"))]
    seeds = [(CASES[name], CASES[name].inputs) for name in names]
    for _ in range(ROUNDS):
        case, inputs = draw.choice(seeds)
        symbol, params = case.symbol.read_bytes(), case.params.read_bytes()
        if victim == "params":
            params = damaged(params, draw)
        else:
            symbol = (damaged if victim == "symbol" else rewired)(symbol, draw)
        with surviving(tmp_path) as folder:
            read_and_convert(folder, symbol, params, inputs)


@pytest.mark.parametrize(
    "pack",
    [lambda files: files["m.onnx"], zipped, tarred, lambda files: tarred(files, "")],
    ids=["onnx", "zip", "tar.gz", "tar"],
)
def test_onnx_files_and_archives(pack, tmp_path):
    draw = random.Random(0)
    whole = pack({"m.onnx": small_cnn(tmp_path / "m.onnx")[0].read_bytes(), "é" * 99: b"text"})
    for _ in range(ROUNDS):
        with surviving(tmp_path) as folder:
            read(*written(folder, {"m": damaged(whole, draw)}))


def verdict(reader, *arguments):
    try:
        return reader(*arguments)
    except InputError as error:
        return error.code


def test_leaving_weights_unread_changes_no_verdict(tmp_path, monkeypatch):
    draw, model = random.Random(0), onnx.load(small_cnn(tmp_path / "m.onnx")[0])
    del model.graph.initializer[:]
    for number, name in enumerate(i for n in model.graph.node for i in n.input if i[0] == "w"):
        kind = [onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE, onnx.TensorProto.INT8][number % 3]
        values = np.arange(24).astype(onnx.helper.tensor_dtype_to_np_dtype(kind))
        tensor = onnx.helper.make_tensor(name, kind, [4, 6], values, raw=number % 2)
        model.graph.initializer.append(tensor)
    whole, verdicts = model.SerializeToString(), []
    for content in [whole, *(damaged(whole, draw) for _ in range(5 * ROUNDS))]:
        (path,) = written(tmp_path / "round", {"m.onnx": content})
        for small in (math.inf, 16):
            monkeypatch.setattr(onnx_without_weights, "_SMALL", small)
            verdicts.append(verdict(read, path))
        assert verdicts[-1] == verdicts[-2]
    assert verdicts[0].format == "onnx" and "invalid_model" in verdicts


def test_describing_arrays_agrees_with_reading_them(tmp_path):
    draw, path = random.Random(0), tmp_path / "x.npz"
    arrays = [np.ones((2, 3), ">f4").T, np.int64(1), np.ones((0, 2), bool), np.array([{}])]
    for number in range(5 * ROUNDS):
        np.save(tmp_path / "x.npy", arrays[number % 4])
        content = (tmp_path / "x.npy").read_bytes()
        path.write_bytes(zipped({"x.npy": damaged(content, draw) if number > 3 else content}))
        expected = verdict(lambda: describe_arrays(read_npz(path)))
        assert verdict(describe_npz, path) == expected
