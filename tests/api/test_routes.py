"""The API with a real database and broker, and no worker."""

import io
import threading

import pytest
from openapi_spec_validator import validate

from tests.api.calls import assert_problem, client_of, upload
from tests.graphs import Graph, small_cnn
from tests.mxnet_models.cases import CASES
from tests.records import record
from tests.stored import new_job
from tunery_api.dispatch import CeleryDispatcher
from tunery_common.hardware import detect_hardware
from tunery_common.record_files import as_line
from tunery_storage.tables import models
from tunery_storage.workers import Host


@pytest.fixture
def model(api, tmp_path):
    return upload(api, small_cnn(tmp_path / "m.onnx", batch="batch")[0]).json["id"]


def submit(api, model, **fields):
    return api.post("/v1/jobs", json={"model": model, "shapes": {"image": [1, 3, 12, 12]}} | fields)


def register(store, name, cpu, alive_for_s=60):
    hardware = detect_hardware().model_copy(update={"cpu": cpu, "cores": 6})
    store.workers.register(name, Host(hardware=hardware, compiler="1"), alive_for_s)
    return hardware.name


def test_a_models_identity_is_its_content_and_its_name_is_no_path(api, model, tmp_path):
    again = upload(api, tmp_path / "m.onnx", name="../../other name.onnx")
    assert (again.status_code, again.json["id"]) == (201, model)
    assert again.json["inputs"] == [
        {"name": "image", "dtype": "float32", "shape": ["batch", 3, 12, 12]}
    ]
    assert not list(tmp_path.rglob("other name.onnx"))


@pytest.mark.parametrize("is_earlier", [False, True])
def test_a_shape_makes_an_initialiser_an_optional_input(api, store, is_earlier, tmp_path):
    g = Graph()
    y = g.Mul(g.input("x", [2]), g.weights(2))
    g.input("w0", [2])
    model = upload(api, g.save(tmp_path / "m.onnx", y)).json
    assert model["optional_inputs"] == [{"name": "w0", "dtype": "float32", "shape": [2]}]
    assert "a value in the file" in api.get(f"/models/{model['id']}").text
    if is_earlier:  # Releases before did not list them.
        with store.database.transaction() as connection:
            connection.execute(models.update().values(document=model | {"optional_inputs": None}))

    def inputs(**shapes):
        job = submit(api, model["id"], shapes=shapes).json
        return [(spec["name"], spec.get("optional")) for spec in job["inputs"]]

    assert inputs() == [("x", None)]
    assert inputs(w0=[2]) == [("x", None), ("w0", True)]
    assert_problem(submit(api, model["id"], shapes={"w": [2]}), 422, "unknown_input", "of 'w0'")


def test_an_mxnet_upload_lists_its_inputs_and_a_job_names_those_without_a_shape(api):
    case = CASES["bert_gluonnlp_0_10"]
    files = [(io.BytesIO(path.read_bytes()), path.name) for path in (case.params, case.symbol)]

    model = api.post("/v1/models", data={"file": files}).json
    refused = submit(api, model["id"], shapes={"data1": [2, 9]})

    assert model["format"] == "mxnet"
    assert {spec["name"]: spec["shape"] for spec in model["inputs"]} == dict.fromkeys(case.inputs)
    assert_problem(refused, 422, "shape_required", "--shape data0=")
    assert "'data2'" in refused.json["detail"] and "data1" not in refused.json["detail"]


@pytest.mark.parametrize(
    ("route", "part", "code"),
    [
        ("/v1/models", "file", "invalid_model"),
        ("/v1/models", "model", "invalid_request"),
        ("/v1/pins", "file", "invalid_records"),
        ("/v1/records/import", "file", "invalid_records"),
        ("/v1/records/import", "records", "invalid_request"),
        ("/v1/samples", "inputs", "invalid_arrays"),
        ("/v1/samples", "outputs", "invalid_request"),
    ],
)
def test_bad_uploads(api, route, part, code):
    assert_problem(api.post(route, data={part: (io.BytesIO(b"hello"), "f")}), 422, code)


@pytest.mark.parametrize(
    ("fields", "status", "code", "words"),
    [
        ({"shapes": {"image": ["8..4", 3, 12, 12]}}, 422, "invalid_request", "8..4 is empty"),
        ({"shapes": {"image": [0, 3, 12, 12]}}, 422, "invalid_request", "shapes"),
        ({"target": "llvm -mcpu=x"}, 422, "unknown_target", "'host'"),
        ({"samples": "s"}, 404, "samples_not_found", "/v1/samples"),
        ({"threads": 0}, 422, "invalid_request", "threads"),
        ({"tuning": {"budget": 5}}, 422, "invalid_request", "budget"),
        ({"tuning": {"tuner": "magic"}}, 422, "unknown_tuner", "xgb"),
        ({"tuning": {"ops": ["relu"]}}, 422, "invalid_request", "'conv'"),
        ({"tuning": {"repeat": 0}}, 422, "invalid_request", "repeat"),
        ({"pin": "p"}, 404, "pin_not_found", "/v1/pins"),
        ({"pin": "p", "force": True}, 422, "invalid_request", "no trials"),
    ],
)
def test_bad_jobs(api, model, fields, status, code, words):
    assert_problem(submit(api, model, **fields), status, code, words)


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'"x"', b"\xff\xfe", b"{}", b"[" * 9999]
)
@pytest.mark.parametrize("media_type", ["application/json", "application/x-www-form-urlencoded"])
def test_a_body_that_is_no_job_is_a_problem_document(api, body, media_type):
    response = api.post("/v1/jobs", data=body, content_type=media_type)
    assert_problem(response, 422, "invalid_request")


def test_unknown_things(api):
    assert_problem(submit(api, "nothing"), 404, "model_not_found")
    assert_problem(api.get("/v1/jobs/nothing"), 404, "job_not_found")
    assert_problem(api.get("/nothing"), 404, "not_found")
    assert_problem(api.delete("/v1/jobs"), 405, "method_not_allowed")


def test_a_job_waits_for_the_first_worker_and_can_be_cancelled(api, model):
    job = submit(api, model).json
    assert (job["state"], job["target"], job["error"]) == ("queued", "host", None)
    assert_problem(api.get(f"/v1/jobs/{job['id']}/artifacts"), 409, "no_artifacts")
    for _ in range(2):
        assert api.post(f"/v1/jobs/{job['id']}/cancel").json["state"] == "cancelled"


def test_host_means_the_workers_hardware(api, store, model):
    gone = register(store, "a", "Old CPU", alive_for_s=0)
    assert submit(api, model).json["target"] == gone
    live = register(store, "b", "New CPU")
    job = submit(api, model).json
    assert (job["target"], job["threads"]) == (live, 6)

    other = register(store, "c", "Other CPU")
    assert_problem(submit(api, model), 422, "ambiguous_target", other)
    assert submit(api, model, target=other).json["target"] == other
    targets = api.get("/v1/targets").json["targets"]
    listed = {each["name"]: each["workers"] for each in targets if each["runs_on"] == "worker"}
    assert listed == {"host": 0, gone: 0, live: 1, other: 1}


def test_a_tuner_must_be_one_of_the_workers(api, store, model):
    host = Host(hardware=detect_hardware(), compiler="1", tuners=("theirs",))
    store.workers.register("a", host, 60)
    assert submit(api, model, tuning={"tuner": "theirs"}).status_code == 201
    assert_problem(submit(api, model, tuning={"tuner": "ga"}), 422, "unknown_tuner", "'theirs'")


def test_records_go_in_and_out(api):
    slow, fast = (as_line(record(rows, seconds)) for rows, seconds in ((1, 2.0), (2, 1.0)))
    files = {"file": [(io.BytesIO(line.encode()), "f") for line in (slow, fast)]}
    assert api.post("/v1/records/import", data=files).json["added"] == 2
    assert api.get("/v1/records?threads=1").json["workloads"][0]["best"]["knobs"] == {"rows": 2}
    assert api.get("/v1/records/export").text == slow + fast
    assert api.get("/v1/records/export?best=true").text == fast
    assert api.post("/v1/records/prune", json={}).json == {"removed": 1, "kept": 1}


@pytest.mark.parametrize("query", ["?limit=0", "?threads=x", "?thread=1", "/export?best=maybe"])
def test_a_bad_filter_is_not_ignored(api, query):
    assert_problem(api.get(f"/v1/records{query}"), 422, "invalid_request")


@pytest.mark.parametrize("body", [b"", b'{"keep": -1}', b'{"dryrun": true}', b"keep=5"])
@pytest.mark.parametrize("media_type", ["application/json", "application/x-www-form-urlencoded"])
def test_a_prune_that_is_not_understood_removes_nothing(api, body, media_type):
    response = api.post("/v1/records/prune", data=body, content_type=media_type)
    assert_problem(response, 422, "invalid_request")


def test_lists_come_in_pages_that_changes_do_not_shift(open_store, database_settings):
    store = open_store(**database_settings)
    api, jobs = client_of(store), [new_job(store, project="default") for _ in range(5)]
    first = api.get("/v1/jobs?limit=2").json
    api.post(f"/v1/jobs/{jobs[3]}/cancel")
    assert api.delete(f"/v1/jobs/{jobs[3]}").status_code == 204
    api.post(f"/v1/jobs/{new_job(store, project='default')}/cancel")
    second = api.get(f"/v1/jobs?limit=2&after={first['next']}").json
    last = api.get(f"/v1/jobs?limit=2&after={second['next']}").json

    assert [job["id"] for page in (first, second, last) for job in page["jobs"]] == jobs[::-1]
    assert last["next"] is None and len(api.get("/v1/jobs?state=cancelled").json["jobs"]) == 1
    for query in ("after=yesterday", "limit=1001", "state=late"):
        assert_problem(api.get(f"/v1/jobs?{query}"), 422, "invalid_request")


def test_what_an_unfinished_job_needs_cannot_be_deleted(api, model):
    job = f"/v1/jobs/{submit(api, model).json['id']}"
    assert api.get("/v1/models").json["models"] == [api.get(f"/v1/models/{model}").json]
    assert_problem(api.delete(f"/v1/models/{model}"), 409, "in_use")
    assert_problem(api.delete(job), 409, "job_unfinished")

    api.post(f"{job}/cancel")

    for route in (f"/v1/models/{model}", job):
        assert [call(route).status_code for call in (api.delete, api.get, api.delete)] == [
            204,
            404,
            404,
        ]
    assert_problem(submit(api, model), 404, "model_not_found")


@pytest.mark.parametrize(("given", "is_kept"), [("deploy-17", True), ('a "b"', False), ("", False)])
def test_a_request_has_an_id(api, given, is_kept):
    answered = api.get("/nothing", headers={"X-Request-Id": given}).headers["X-Request-Id"]
    assert answered and (answered == given) == is_kept


def test_readiness_follows_the_blob_store(api, store):
    assert api.get("/readyz").status_code == 200
    (store.settings.home / "blobs").rename(store.settings.home / "moved")
    assert_problem(api.get("/readyz"), 503, "storage_unavailable")
    assert api.get("/healthz").status_code == 200


def test_readiness_waits_for_the_broker_and_the_others_at_once(api, store, monkeypatch):
    both = threading.Barrier(2, timeout=30)
    monkeypatch.setattr(store.database, "check", both.wait)
    monkeypatch.setattr(CeleryDispatcher, "check", lambda _: both.wait())
    assert api.get("/readyz").json["broker"] == "ok"


def test_the_openapi_document_is_valid_and_has_every_route(api):
    document = api.get("/openapi.json").json
    validate(document)
    rules = {
        rule.rule for rule in api.application.url_map.iter_rules() if "pages." not in rule.endpoint
    }
    public = {rule for rule in rules if not rule.startswith(("/static", "/openapi", "/v1/blobs"))}
    assert {path.replace("{", "<").replace("}", ">") for path in document["paths"]} == public
