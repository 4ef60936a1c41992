"""A wrong value in a job's form, and the way from one job to the next."""

import io
import re

import numpy as np
import pytest

from tests.api.calls import client_of
from tests.calibration_data import as_parts
from tests.pages.reading import JobForm, errors_of, links_of, text_of
from tests.pages.test_forms import send, signed_in
from tests.stored import HARDWARE, HOST, succeeded_job
from tests.uploads import npz
from tunery.documents import Calibration, JobError, Model, Pin, TensorSpec
from tunery_api.pages import compiling


def add(store, inputs=2, kind="onnx", shape=("n", 4)):
    specs = [TensorSpec(name=f"in{n}", dtype="float32", shape=shape) for n in range(inputs)]
    spare = [TensorSpec(name="gain", dtype="float32", shape=[])]
    model = Model(id="m", format=kind, inputs=specs, outputs=[], optional_inputs=spare)
    store.models.add("p", model, {})


def arrays(count=2, **changes):
    made = {f"in{n}": np.ones((3, 4), np.float32) for n in range(count)} | changes
    return io.BytesIO(npz(**{n: a for n, a in made.items() if a is not None})), "x.npz"


def job_at(store, answer):
    return store.jobs.get("p", answer.location.removeprefix("/jobs/"))


@pytest.fixture
def browser(store):
    store.workers.register("w", HOST, 3600)
    return signed_in(store)


def test_each_wrong_value_is_explained_beside_its_field_and_the_rest_is_kept(store, browser):
    add(store)
    store.calibrations.add("p", Calibration(id="c", sets=8, inputs=[]), {})
    form = JobForm(browser.get("/models/m"))
    form.fields |= {"shape1": "2,4", "release": "fraud", "min_speedup": "1.5", "force": "on"}
    auto = {"precision": "auto", "calibration_id": "c"}
    for field, text, words, others in [
        ("shape0", "2,x,?y", "is no shape", {}),
        ("shape0", "2,5", "does not fit input 'in0'", {}),
        ("shape0", "9..2,4", "Give its lower end first", {}),
        ("shape0", "1,4;2,4", "another input has 3", {"shape1": "1,4;2,4;3,4"}),
        ("shape0", "1,4;" * 65, "up to 64 shapes", {}),
        ("shape0", "2000000000,4", "past the limit", {}),
        ("shape0", "", "A GPU needs fixed sizes", {"target": "cuda-sm80", "shape1": ""}),
        ("target", "mars", "no target 'mars'", {}),
        ("budget", "-5", "is no duration", {}),
        ("budget", "2d", "past the limit", {}),
        ("budget", "30d", "Give a shorter time", {}),
        ("threads", "0", "from 1 to 1,024", {}),
        ("threads", "1.5", "no whole number", {}),
        ("threads", "2", "is a GPU", {"target": "cuda-sm80"}),
        ("precision", "float16", "is for GPUs", {}),
        ("precision", "int3", "in the list", {}),
        ("max_error", "0.1", "would have no effect", {}),
        ("max_error", "nan", "above 0 and below 1", auto),
        ("keep_float32", "x" * 2000, "1,024 characters", auto),
        ("release", "a b", "is no name for a release", {}),
        ("max_latency_ms", "0", "must be above 0", {}),
        ("min_speedup", "fast", "is no ratio", {}),
    ]:
        page = form.send(browser, **others, **{field: text})
        assert page.status_code == 422 and list(errors := errors_of(page)) == [field], text
        assert words in errors[field]
        kept, sent = JobForm(page).fields, form.fields | others | {field: text}
        assert all(kept[n] == sent[n] for n in sent.keys() - {"key"} if sent[n] != "int3"), text

    page = form.send(browser, shape0="x", budget="y", threads="z", precision="int8")
    assert errors_of(page).keys() == {"shape0", "budget", "threads", "calibration"}
    assert store.jobs.count_queued("p") == 0


def test_of_60_inputs_only_the_wrong_one_is_named(store, browser):
    add(store, 60)
    form = JobForm(browser.get("/models/m"))
    sets = {
        f"{n}.npz": arrays(60, in0=np.full((3, 4), n, "f4"), in41=None)[0].read() for n in range(8)
    }
    for changes, field in [
        ({"shape41": "1,2,3"}, "shape41"),
        ({"inputs": arrays(60, in41=None)}, "inputs"),
        ({"inputs": arrays(60, in41=np.ones((3, 5), "f4"))}, "inputs"),
        ({"inputs": arrays(60), "shape41": "2,4"}, "shape41"),
        ({"precision": "auto", "calibration": as_parts(sets)}, "calibration"),
    ]:
        errors = errors_of(form.send(browser, **changes))
        assert list(errors) == [field] and set(re.findall(r"in\d+", errors[field])) == {"in41"}


def test_an_mxnet_input_is_told_that_it_needs_a_shape_or_another_type(store, browser):
    add(store, kind="mxnet", shape=None)
    form = JobForm(browser.get("/models/m"))
    assert list(errors_of(form.send(browser, shape0="1,4"))) == ["shape1"]
    assert list(errors_of(form.send(browser, shape0="1", shape1="1", dtype1="odd"))) == ["dtype1"]


def test_the_other_forms_explain_beside_their_fields_too(store, browser):
    job, _ = succeeded_job(store, b"code")
    assert "unknown" in errors_of(send(browser, "/sign-in", token="odd"))["token"]
    assert "Choose the model's files" in errors_of(send(browser, "/models"))["files"]
    for name in (" ", "a b"):
        assert list(errors_of(send(browser, f"/jobs/{job}/promote", release=name))) == ["release"]


def test_a_form_from_an_earlier_session_comes_back_filled_in(store, browser):
    add(store)
    form = JobForm(browser.get("/models/m"))
    send(browser, "/sign-in", token=store.tokens.create("p", "writer")[1])
    page = form.send(browser, budget="7s")
    assert page.status_code == 403 and "out of date" in page.text
    assert job_at(store, JobForm(page).send(browser)).request.tuning.budget_s == 7


def test_a_restored_form_starts_a_new_job_once_its_last_has_ended(store, browser, monkeypatch):
    add(store)
    form, made = JobForm(browser.get("/models/m")), []
    for end in (
        lambda job: store.jobs.cancel("p", job),
        lambda job: store.leases.claim(job, HARDWARE).fail(JobError(code="c", message="No.")),
        lambda job: store.jobs.cancel("p", job),
    ):
        (job,) = {job_at(store, form.send(browser)).id for _ in range(2)}
        end(job)
        made.append(job)
    assert len(set(made)) == 3

    store.models.delete("p", "m")
    succeeded_job(store, b"code")
    monkeypatch.setattr(compiling, "_DOUBLE_CLICK_S", 3600)
    hit = JobForm(browser.get("/models/m"))
    assert hit.send(browser).location == (first := hit.send(browser).location)
    monkeypatch.setattr(compiling, "_DOUBLE_CLICK_S", 0)
    assert hit.send(browser).location != first


def test_a_job_shows_its_request_and_compile_again_repeats_all_of_it(store, browser):
    add(store)
    api = client_of(store, "p")
    store.pins.add("p", Pin(id="ab" * 32, records=0), {})
    samples = api.post("/v1/samples", data={"inputs": arrays()}).json["id"]
    sets = {f"{n}.npz": arrays(in0=np.full((3, 4), n, "f4"))[0].read() for n in range(8)}
    calibration = api.post("/v1/calibrations", data={"file": as_parts(sets)}).json["id"]
    everything = {
        "model_name": "my <b>.onnx",
        "shapes": [{"in0": ["2..8", 4], "in1": ["2..8", 4]}, {"in0": [1, 4], "in1": [1, 4]}],
        "open": True,
        "threads": 2,
        "precision": "int8",
        "calibration": calibration,
        "max_error": 0.025,
        "keep_float32": ["head.*", "a b"],
        "samples": samples,
        "force": True,
        "tuning": {"budget_s": 12.3456789, "trials": 9, "seed": 3, "ops": ["conv", "dense"]},
        "gates": {"max_latency_ms": 0.00005, "min_speedup": 1.25, "require_verified": True},
        "release": "fraud",
    }
    for asked, shown in [
        ({"target": "graviton", "shapes": [{"gain": []}]}, ["With no device", "gain float32[]"]),
        ({"pin": "ab" * 32, "shapes": [{}]}, ["Pinned to the records abababababab"]),
        (
            everything,
            [
                "9 trials",
                "only conv, dense",
                "0.npz and 7 more (8 sets",
                "in1 float32[3, 4]",
                "0.025",
            ],
        ),
    ]:
        made = api.post("/v1/jobs", json={"model": "m", "dtypes": {}, **asked})
        assert made.status_code == 201, made.json
        job = made.json["id"]
        first, page = store.jobs.get("p", job), browser.get(f"/jobs/{job}")
        assert [words for words in shown if words not in text_of(page)] == []

        form = JobForm(browser.get(links_of(page)["Compile again"]))
        again = job_at(store, JobForm(form.send(browser, threads="?")).send(browser, **form.fields))

        assert again.id != job and again.model_name == first.model_name
        assert again.request.model_dump() == first.request.model_dump()
    assert job_at(store, form.send(browser, carried_trials=None)).request.tuning.trials is None


def test_compile_again_leaves_behind_what_the_target_imposed_and_says_what_is_gone(store, browser):
    add(store)
    form = JobForm(browser.get("/models/m"))
    job = job_at(store, form.send(browser, target="cuda-sm80", inputs=arrays()))
    again = JobForm(browser.get(f"/jobs/{job.id}/again"))
    moved = job_at(store, again.send(browser, target="host"))
    assert moved.request.tuning.is_automatic and moved.request.tuning.tuner == "xgb"

    for each in (job, moved):
        store.jobs.cancel("p", each.id)
    store.samples.delete("p", job.request.samples)
    assert "no longer has" in errors_of(browser.get(f"/jobs/{job.id}/again"))["inputs"]
    store.models.delete("p", "m")
    page = browser.get(f"/jobs/{job.id}")
    assert "has been deleted" in page.text and "Compile again" not in page.text


def test_a_target_whose_tracker_has_no_device_says_so_on_the_form(open_store, lab):
    store = open_store(TUNERY_TARGETS=str(lab.targets_file()))
    add(store)
    assert '<option data-note="absent">lab' in signed_in(store).get("/models/m").text
