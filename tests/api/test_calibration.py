"""Calibration data as an upload, and the jobs that name it. Nothing here is compiled."""

import io
import resource

import psutil
import pytest

from tests.api.calls import assert_problem, client_of
from tests.calibration_data import accuracy, as_parts, relu_model, sets
from tests.loopback import serving
from tests.stored import HARDWARE, HOST, build_of, overwrite
from tests.uploads import written, zipped
from tunery import Client, InputError
from tunery.documents import JobRequest, SearchProgress, TuningSummary
from tunery_storage.builds import build_key
from tunery_storage.garbage import collect_garbage


@pytest.fixture
def api(store):
    store.workers.register("w", HOST, 3600)
    return client_of(store, "p")


@pytest.fixture
def client(store, api):
    with (
        serving(api.application) as url,
        Client(url, token=store.tokens.create("p", "writer")[1]) as client,
    ):
        yield client


def upload(api, files):
    return api.post("/v1/calibrations", data={"file": as_parts(files)})


@pytest.fixture
def submit(api):
    model = api.post("/v1/models", data={"file": (io.BytesIO(relu_model()), "m.onnx")}).json["id"]
    usual = {"model": model, "precision": "auto", "calibration": upload(api, sets()).json["id"]}
    return lambda **fields: api.post("/v1/jobs", json=usual | fields)


def test_it_is_its_projects_own_and_is_kept_while_a_job_needs_it(store, api, submit):
    (listed,) = api.get("/v1/calibrations").json["calibrations"]
    route, theirs = f"/v1/calibrations/{listed['id']}", client_of(store, "other")
    assert (listed["name"], listed["sets"]) == ("000.npz and 7 more", 8)
    assert api.get(route).json == listed
    assert_problem(theirs.get(route), 404, "calibration_not_found")
    assert theirs.get("/v1/calibrations").json["calibrations"] == []

    # The same arrays under other names are the same upload, and errors use the new names.
    renamed = {f"new/{name}": content for name, content in sets().items()}
    assert upload(api, {"c.zip": zipped(renamed)}).json == listed | {"name": "c.zip"}
    assert_problem(submit(shapes={"x": [3, 4]}), 422, "invalid_calibration", "'new/000.npz'")
    assert collect_garbage(store, None).blobs == 1  # The index with the old names.

    job = submit().json
    assert (job["calibration"], job["max_error"], job["accuracy"]) == (listed["id"], 0.01, None)
    assert job["open_shape_sets"], "Calibration data fixes no size."
    assert_problem(api.delete(route), 409, "in_use")
    assert collect_garbage(store, 0).uploads == 0
    api.post(f"/v1/jobs/{job['id']}/cancel")
    collected = collect_garbage(store, 0)
    assert (collected.uploads, collected.blobs) == (2, 3)
    assert_problem(api.get(route), 404, "calibration_not_found")


def test_options_that_do_not_go_together_are_refused_and_make_no_job(api, submit):
    plain = {"precision": "float32", "calibration": None}
    for fields, words in [
        ({"calibration": None}, "Add calibration"),
        ({"precision": "float32"}, "calibration would have no effect"),
        (plain | {"max_error": 0.1, "keep_float32": ["a"]}, "max_error and keep_float32 would"),
        ({"pin": "x"}, "Compile that job's narrowed.onnx with pin"),
        ({"target": "cuda-sm80"}, "precision auto is for CPUs"),
        (plain | {"precision": "float16"}, "float16 is for GPUs"),
        ({"max_error": 0}, "max_error"),
        ({"max_error": 1}, "max_error"),
        ({"keep_float32": [""]}, "keep_float32"),
    ]:
        assert_problem(answer := submit(**fields), 422, "invalid_request", words)
        assert "Value error" not in answer.text
    assert_problem(submit(tuning={"trials": 0, "budget_s": 90_000}), 422, "limit_exceeded")
    assert_problem(submit(calibration="lost"), 404, "calibration_not_found")
    assert_problem(api.post("/v1/calibrations"), 422, "invalid_request", "parts named 'file'")
    assert api.get("/v1/jobs").json["jobs"] == []
    assert submit(target="raspberry-pi-4").json["state"] == "queued"
    unset = {"calibration", "max_error", "keep_float32"}
    assert unset.isdisjoint(JobRequest(model="m").model_dump())


def test_a_job_shows_its_search_and_then_its_accuracy_and_so_does_a_hit(store, api, submit):
    lease = store.leases.claim(submit().json["id"], HARDWARE)
    route, shown = f"/v1/jobs/{lease.job.id}", []
    for stage, unit, done in [
        ("calibrating", "inputs", 2),
        ("calibrating", "inputs", 6),
        ("choosing precisions", "layers", 1),
        ("choosing precisions", "plans", 3),
    ]:
        lease.report(stage=stage, search=SearchProgress(done=done, total=8, unit=unit, seconds=20))
        shown.append(api.get(route).json)
    for seconds in (0, 50):
        lease.report(stage="tuning", tuning=TuningSummary(seconds=seconds))
        shown.append(api.get(route).json)
    assert [job["search"] and job["search"]["done"] for job in shown] == [2, 6, 1, 3, None, None]
    assert (progress := [job["progress"] for job in shown]) == sorted(set(progress))

    build = build_of(store, b"code")
    build.key = build_key(lease.job.request, lease.job.shape_sets, HARDWARE, HOST.compiler)
    build.accuracy = accuracy(error=0.008, limit=0.01, limit_is_default=True)
    lease.publish(build, TuningSummary())

    assert api.get(route).json["accuracy"] == build.accuracy.model_dump()
    assert "error 0.008, within the default limit of 0.01" in api.get(f"{route}/logs").text
    hit = submit(max_error=0.01).json
    assert (hit["cache"], hit["state"]) == ("hit", "succeeded")
    assert hit["accuracy"] == build.accuracy.model_dump() | {"limit_is_default": False}


def test_the_client_sends_more_files_than_it_may_have_open_and_only_once(store, client, tmp_path):
    files, sent = sets(300), []
    written(folder := tmp_path / "inputs", files | {"README": b"Not sent."})

    def send():
        sent.clear()
        return client.upload_calibration(folder, on_progress=lambda *sizes: sent.append(sizes))

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 100, hard))
    try:
        calibration = send()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    assert (calibration.name, calibration.sets) == ("inputs", 300)
    assert sent == sorted(sent) and sent[-1] == (sum(map(len, files.values())),) * 2

    assert send() == calibration and not sent
    blob, _ = store.calibrations.get("p", calibration.id).files.values()
    overwrite(store, blob, None)
    assert send() == calibration and sent, "Uploading again repairs a lost file."
    assert store.files.are_sound(store.calibrations.get("p", calibration.id).files.values())


def test_the_client_refuses_before_it_uploads_and_takes_a_path_or_an_id(api, client, tmp_path):
    model, archive = written(tmp_path, {"m.onnx": relu_model(), "c.zip": zipped(sets())})
    for fields, words in [
        ({"precision": "int8"}, "Add calibration"),
        ({"calibration": archive}, "no effect"),
        ({"precision": "int8", "calibration": archive, "target": "cuda-sm80"}, "is a GPU"),
        ({"precision": "int8", "calibration": tmp_path / "nowhere"}, "Cannot read"),
    ]:
        with pytest.raises(InputError, match=words):
            client.compile(model, **fields)
    assert [api.get(f"/v1/{kind}").json[kind] for kind in ("models", "calibrations")] == [[], []]

    for given in (str(archive), client.upload_calibration(archive).id):
        with pytest.raises(InputError, match=r"'000\.npz' does not fit"):
            client.compile(model, precision="int8", calibration=given, shapes={"x": [1, 4]})
