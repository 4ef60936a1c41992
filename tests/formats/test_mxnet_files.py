import json
import struct

import numpy as np
import pytest

from tests.encodings import every_encoding, saved
from tests.mxnet_models.cases import CASES, run_conversion
from tests.uploads import read, stored, written
from tunery.errors import InputError
from tunery_compiler.verification.comparison import compare
from tunery_formats.mxnet.params import read_params
from tunery_formats.uploads import Upload

CASE = CASES["module"]
SYMBOL, PARAMS = CASE.symbol.read_bytes(), CASE.params.read_bytes()
OTHER_EPOCH = CASES["numpy_shapes"].params.read_bytes()
NOTES = {"README.md": b"# Model", "synset.txt": b"cat"}


def read_files(folder, files):
    return read(*written(folder, files))


def renamed(params, rename):
    """The names stand at the end of the file, each after its length."""
    names = [name.decode() for name in _stored_names(params)]
    old, new = (
        b"".join(struct.pack("<Q", len(name)) + name.encode() for name in each)
        for each in (names, map(rename, names))
    )
    return params.removesuffix(old) + new


def _stored_names(params):
    rest = params[params.index(b"arg:") - 8 :]
    while rest:
        end = 8 + struct.unpack_from("<Q", rest)[0]
        yield rest[8:end]
        rest = rest[end:]


def edited(name, operator, **changes):
    """The case's symbol, with other attributes for its first node of this operator."""
    document = json.loads(CASES[name].symbol.read_text())
    node = next(node for node in document["nodes"] if node["op"] == operator)
    node["op"] = changes.pop("op", operator)
    node.setdefault("attrs", {}).update(changes)
    return json.dumps(document).encode()


def test_the_inputs_have_no_shape_and_a_label_is_none_of_them(tmp_path):
    contents = read_files(tmp_path, {"m-symbol.json": SYMBOL, "m-0000.params": PARAMS})
    assert contents.format == "mxnet"
    assert [(spec.name, spec.shape) for spec in contents.inputs] == [("data", None)]
    assert [spec.name for spec in contents.outputs] == ["softmax_output"]


@pytest.mark.parametrize(
    "files",
    [
        {"b.params": PARAMS, "a.json": b"\xef\xbb\xbf" + SYMBOL.replace(b"\n", b"\r\n")},
        {"graph": SYMBOL.decode().encode("utf-16"), "weights": PARAMS},
        {"m-symbol.json": json.dumps(json.loads(SYMBOL), sort_keys=True).encode(), "w": PARAMS},
        {"m-symbol.json": SYMBOL, "m-0007.params": PARAMS, "best.params": PARAMS, **NOTES},
    ],
    ids=["BOM and CRLF", "UTF-16 without suffixes", "laid out anew", "a copy and notes"],
)
def test_it_is_the_same_model_however_it_was_saved(files, tmp_path):
    clean = read_files(tmp_path / "clean", {"m-symbol.json": SYMBOL, "m-0000.params": PARAMS})
    assert stored(read_files(tmp_path, files)) == stored(clean)


@every_encoding
def test_a_symbol_is_known_by_its_content_in_every_encoding(encoding, tmp_path):
    clean = read_files(tmp_path / "clean", {"m-symbol.json": SYMBOL, "m-0000.params": PARAMS})
    graph = saved(f"\r\n{SYMBOL.decode()}", encoding)
    assert stored(read_files(tmp_path, {"graph": graph, "weights": PARAMS})) == stored(clean)
    with pytest.raises(InputError, match="'graph' is cut off or damaged"):
        read_files(tmp_path / "cut", {"graph": graph[:-41], "weights": PARAMS})


@every_encoding
def test_a_web_page_is_known_in_every_encoding(encoding, tmp_path):
    with pytest.raises(InputError, match="an HTML or XML page"):
        read_files(tmp_path, {"m-symbol.json": saved("\n<html>", encoding), "w": PARAMS})


@pytest.mark.parametrize(
    ("symbol", "params", "words"),
    [
        (SYMBOL, [], "without its weights"),
        (None, [PARAMS], "but not its graph"),
        (SYMBOL, [PARAMS, OTHER_EPOCH], "several parameter files: 'm-0.params', 'm-1.params'"),
        (SYMBOL, [renamed(PARAMS, lambda n: n[4:].replace("_", "."))], "save_parameters"),
        (SYMBOL, [CASES["zoo_alexnet"].params.read_bytes()], "lacks weights"),
        (SYMBOL, [PARAMS[:-1]], "cut off"),
        (SYMBOL[:-9], [PARAMS], "cut off"),
        (SYMBOL, [b"version https://git-lfs.github.com/spec/v1"], "git lfs pull"),
        (b"<!DOCTYPE html>", [PARAMS], "raw file"),
        (b"[" * 100_000, [PARAMS], "damaged"),
        (b"", [PARAMS], "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_with_the_files_is_named(symbol, params, words, tmp_path):
    files = {f"m-{epoch}.params": content for epoch, content in enumerate(params)}
    with pytest.raises(InputError, match=words):
        read_files(tmp_path, files | ({} if symbol is None else {"m-symbol.json": symbol}))


def test_names_without_their_prefix_are_taken_too(tmp_path):
    (params,) = written(tmp_path, {"m.params": renamed(PARAMS, lambda name: name[4:])})
    outputs = run_conversion(CASE.symbol, params, CASE.inputs)
    assert compare(outputs, CASE.expected).mismatch is None


def test_params_that_are_cut_anywhere_are_refused(tmp_path):
    whole = CASES["sparse_weights"].params.read_bytes()
    for length in range(8, len(whole)):
        (path,) = written(tmp_path, {"m.params": whole[:length]})
        with pytest.raises(InputError, match="cut off"):
            read_params(Upload(name=path.name, path=path))


@pytest.mark.parametrize(
    ("name", "operator", "changes", "words"),
    [
        ("module", "LRN", {"op": "Custom"}, r"cannot compile: Custom \('lrn0'\)"),
        ("module", "Dropout", {"mode": "always"}, "Dropout with mode=always"),
        ("module", "Pooling", {"stride": "two"}, "attribute 'stride' is 'two'"),
        ("operators_creation", "_arange", {"start": "1e18"}, "would need a tensor of shape"),
    ],
)
def test_a_node_that_cannot_be_converted_is_named(name, operator, changes, words, tmp_path):
    (symbol,) = written(tmp_path, {"m.json": edited(name, operator, **changes)})
    with pytest.raises(InputError, match=words):
        run_conversion(symbol, CASES[name].params, CASES[name].inputs)


def test_a_shape_that_does_not_fit_names_the_node_and_what_it_needs():
    channels_last = {"data": np.zeros((2, 20, 20, 3), np.float32)}
    with pytest.raises(InputError, match=r"'first' cannot take float32\[2, 20, 20, 3\]"):
        run_conversion(CASE.symbol, CASE.params, channels_last)
