"""From the form's fields for precision to a job, and to the accuracy on its page."""

import io
import re
import threading
from html import unescape

import pytest

from tests.calibration_data import as_parts, dense_model, relu_model, sets
from tests.pages.test_forms import send, signed_in
from tests.stored import HARDWARE, HOST
from tests.uploads import npz, zipped
from tunery.documents import Calibration, SearchProgress
from tunery_worker.running import run_job


@pytest.fixture
def browser(store):
    store.workers.register("w", HOST, 3600)
    return signed_in(store)


def model_page(browser, content):
    return send(browser, "/models", file=(io.BytesIO(content), "m.onnx")).location


def error_of(page):
    return unescape(re.search(r'role="alert">(.*?)</p>', page.text)[1])


def test_calibration_data_outlasts_an_error_and_is_offered_again(store, browser):
    place = model_page(browser, relu_model())
    store.calibrations.add("p", Calibration(id="x", name="unfit", sets=8, inputs=[]), {})
    assert "earlier upload" not in browser.get(place).text

    def submit(**fields):
        return send(browser, f"{place}/jobs", **{"precision": "auto"} | fields)

    bad = sets() | {"<b>.npz": npz(x=[float("nan")])}
    assert "'<b>.npz' holds NaN" in error_of(submit(calibration=as_parts(bad)))
    page = submit(calibration=as_parts(sets()), max_error="5", keep_float32="head")
    assert error_of(page).startswith("Give the error limit as a share above 0 and below 1")
    assert ">head</textarea>" in page.text
    chosen = re.search(r'<option value="(\w+)" selected>000.npz and 7 more', page.text)[1]
    assert f'<option value="{chosen}">' in browser.get(place).text
    for fields, words in [
        ({}, "Add calibration data"),
        ({"calibration_id": chosen, "precision": "float32"}, "calibration data would have no"),
        ({"calibration_id": chosen, "max_error": "low"}, "'low' is no share"),
        ({"calibration_id": chosen, "shape0": "3,4"}, "'000.npz' does not fit"),
        ({"calibration_id": "gone"}, "no longer has that calibration data"),
    ]:
        assert words in (error := error_of(submit(**fields)))
        assert not re.search(r"--|/v1|max_error", error)

    place = submit(calibration_id=chosen, max_error="5%", keep_float32=" a b\r\n\r\nc*").location

    lease = store.leases.claim(place.removeprefix("/jobs/"), HARDWARE)
    wanted = lease.job.request
    assert (wanted.calibration, wanted.max_error) == (chosen, 0.05)
    assert wanted.keep_float32 == ["a b", "c*"]
    lease.report(stage="calibrating", search=SearchProgress(done=3, total=8))
    assert "Calibrating: 3 of 8 inputs" in browser.get(place).text


def test_a_job_from_the_form_ends_with_its_accuracy_and_keeps_it_with_new_samples(
    store, browser, tmp_path
):
    model, files = dense_model(tmp_path)
    place = model_page(browser, model.read_bytes())
    archive = {"inputs.zip": zipped({file.name: file.read_bytes() for file in files})}

    def run(**fields):
        fields |= {"precision": "int8", "threads": "1", "budget": "1s", "max_error": "0.05"}
        page = send(browser, f"{place}/jobs", calibration=as_parts(archive), **fields).location
        run_job(store, HOST, job_id := page.removeprefix("/jobs/"), threading.Event())
        return store.jobs.get("p", job_id).public(), page

    job, page = run()

    assert job.state == "succeeded", job.error
    assert job.accuracy.error <= job.accuracy.limit == 0.05 and job.search is None
    assert [layer.name for layer in job.accuracy.layers] == ["body", "head"]
    text = browser.get(page).text
    assert all(words in text for words in ("limit of 0.05", "Calibrating.", " inputs after "))
    assert ("files/narrowed.onnx" in text) == (job.accuracy.float32_reason is None)
    assert "Time against error" in browser.get(f"{page}/report").text

    again, _ = run(inputs=as_parts({"x.npz": files[0].read_bytes()}))
    assert (again.state, again.cache, again.accuracy) == ("succeeded", "hit", job.accuracy)
    assert again.verification.inputs == "samples"
