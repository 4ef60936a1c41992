"""The same bytes under several file names."""

import gzip
import hashlib
import io

from tests.api.calls import client_of
from tests.calibration_data import relu_model

MODEL = relu_model()


def upload(api, name, content=MODEL):
    return api.post("/v1/models", data={"file": (io.BytesIO(content), name)}).json


def look_up(api, name, content=MODEL):
    files = [{"name": name, "sha256": hashlib.sha256(content).hexdigest()}]
    return api.post("/v1/models/lookup", json={"files": files}).json


def test_a_model_keeps_every_name_and_a_job_shows_its_own(open_store, database_settings):
    store = open_store(**database_settings)
    api, other = client_of(store, "p"), client_of(store, "other")
    model = upload(api, "monday.onnx")["id"]

    def submit(client=api, **fields):
        return client.post("/v1/jobs", json={"model": model, **fields}).json["model_name"]

    shown = [submit()]
    for send, name in [(upload, "dir/tuesday.onnx"), (look_up, "friday.onnx")]:
        send(api, name)
        shown.append(submit())
    assert upload(other, "theirs.onnx")["names"] == [submit(other)] == ["theirs.onnx"]
    shown.append(submit(model_name="monday.onnx\x1b"))

    assert shown == ["monday.onnx", "tuesday.onnx", "friday.onnx", "monday.onnx"]
    assert [job["model_name"] for job in api.get("/v1/jobs").json["jobs"]] == shown[::-1]
    again = look_up(api, "tuesday.onnx")
    assert again["names"] == ["tuesday.onnx", "friday.onnx", "monday.onnx"]
    assert [again] == [api.get(f"/v1/models/{model}").json] == api.get("/v1/models").json["models"]


def test_a_packed_model_is_named_after_its_own_file_and_deletion_forgets_the_names(api):
    packed = gzip.compress(MODEL)
    model = upload(api, "a.onnx.gz", packed)["id"]
    assert look_up(api, "b.onnx.gz", packed)["code"] == "model_not_found"
    upload(api, "b.onnx.gz", packed)
    assert look_up(api, "a.onnx.gz", packed)["names"] == ["a.onnx", "b.onnx"]

    api.delete(f"/v1/models/{model}")

    assert upload(api, "c.onnx")["names"] == ["c.onnx"]
