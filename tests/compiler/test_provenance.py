"""What the manifest says of the model that it was compiled from."""

import hashlib
import json

import onnx
import onnxruntime
import pytest

from tests.api.calls import client_of
from tests.calibration_data import as_parts, dense_model
from tests.commands import tunery_command
from tests.graphs import Graph
from tests.mxnet_models.cases import CASES
from tunery.documents import ModelMetadata
from tunery_compiler import RecordFile, apply_history_best, build, import_model
from tunery_compiler.building.manifest import read_manifest
from tunery_formats.onnx_metadata import metadata_of, read_outline

# Longer than the fields that are read whole, with spaces at its ends as in PP-OCR's.
ALPHABET = "\n".join([" ", "\0", '"', *map(chr, range(0x4E00, 0x6000)), " "])


def relu():
    graph = Graph()
    return graph.model(graph.Relu(graph.input("x", [2, 4], declared=["n", 4])))


def described(model):
    model.producer_name, model.domain, model.model_version = "Paddle", "com.example", 7
    model.doc_string, model.graph.name, model.graph.doc_string = "Reads lines.", "rec", "Its graph."
    for key, value in [("character", ALPHABET), ("twice", "1"), ("twice", "2"), ("", "")]:
        model.metadata_props.add(key=key, value=value)
    model.graph.metadata_props.add(key="of the graph", value="is left out")
    return model


def by_onnxruntime(path):
    found = onnxruntime.InferenceSession(path).get_modelmeta()
    return {name: getattr(found, name) for name in dir(found) if not name.startswith("_")}


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def built(folder, *files, **options):
    model = import_model(*files, threads=1, **options)
    build(model, apply_history_best(model, RecordFile(folder / "none.jsonl")), folder / "out")
    return read_manifest(folder / "out")


@pytest.mark.parametrize("version", [None, 0, -3])
def test_a_file_that_says_little_is_read_as_onnxruntime_reads_it(version, tmp_path):
    model = relu()
    if version is not None:
        model.model_version = version
    onnx.save(model, path := tmp_path / "m.onnx")
    assert metadata_of(read_outline(path)).model_dump() == by_onnxruntime(path)


def test_text_that_is_not_utf8_refuses_no_model(tmp_path):
    content = described(relu()).SerializeToString().replace(b"Reads", b"R\xe9ads")
    (tmp_path / "m.onnx").write_bytes(content)
    assert metadata_of(read_outline(tmp_path / "m.onnx")).description == "R\ufffdads lines."


def test_a_job_with_several_sets_of_shapes_says_where_it_came_from(tmp_path):
    onnx.save(described(relu()), path := tmp_path / "m.onnx")
    options = "--shape=1,4", "--shape=2..8,4", "--threads=1", "--seed=5", "--force"

    done = tunery_command(tmp_path / "home", "compile", path, "-o", tmp_path / "out", *options)

    assert done.returncode == 0, done.stderr
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["metadata"] == by_onnxruntime(path)
    assert manifest["metadata"]["custom_metadata_map"]["character"] == ALPHABET
    source, used = manifest["provenance"]["source"], manifest["provenance"]["options"]
    assert source == {"format": "onnx", "sha256": sha256(path), "weights": {}}
    assert used["shapes"] == [{"x": "float32[1, 4]"}, {"x": "float32[n=2..8, 4]"}]
    assert (used["threads"], used["force"], used["tuning"]["seed"]) == (1, True, 5)
    assert manifest["versions"]["onnx"] == onnx.__version__


def test_a_narrowed_artifact_tells_of_the_users_file(store, tmp_path):
    path, _ = dense_model(tmp_path)
    onnx.save(described(onnx.load(path)), path)
    options = {"precision": "int8", "calibration": tmp_path / "inputs", "max_error": 0.2}

    manifest = built(tmp_path, path, target="x86-64-v3", **options)

    assert "narrowed.onnx" in manifest.files
    assert manifest.metadata.model_dump() == by_onnxruntime(path)
    assert manifest.provenance.source.sha256 == sha256(path)
    sent = as_parts({file.name: file.read_bytes() for file in options["calibration"].iterdir()})
    uploaded = client_of(store).post("/v1/calibrations", data={"file": sent}).json
    used = manifest.provenance.options
    assert (used.precision, used.max_error, used.calibration) == ("int8", 0.2, uploaded["id"])


def test_the_library_tells_of_the_files_that_it_read_with_their_external_data(tmp_path):
    graph, path = Graph(), tmp_path / "m.onnx"
    model = described(graph.model(graph.MatMul(graph.input("x", [2, 30]), graph.weights(30, 20))))
    onnx.save(model, path, save_as_external_data=True, location="w.bin")
    expected = sha256(path), {"w.bin": sha256(tmp_path / "w.bin")}, by_onnxruntime(path)
    imported = import_model(path, threads=1)
    onnx.save(relu(), path)  # As the next round of training would.

    build(imported, apply_history_best(imported, RecordFile(tmp_path / "r")), tmp_path / "out")

    manifest = read_manifest(tmp_path / "out")
    source = manifest.provenance.source
    assert (source.sha256, source.weights, manifest.metadata.model_dump()) == expected


def test_an_mxnet_model_has_digests_and_no_metadata(tmp_path):
    case = CASES["gluon_recurrent"]
    samples = case.samples["sample_inputs"]
    manifest = built(tmp_path, case.symbol, params=case.params, sample_inputs=samples)
    assert manifest.metadata == ModelMetadata()
    source = manifest.provenance.source
    assert (source.format, source.weights) == ("mxnet", {"params": sha256(case.params)})
