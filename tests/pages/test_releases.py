"""The forms that release a job and roll a release back."""

import io
import re
from html import unescape

from tests.calibration_data import relu_model
from tests.pages.test_forms import send, signed_in
from tests.stored import HOST, succeeded_job


def test_a_job_is_promoted_and_a_double_click_rolls_back_once(store):
    browser, reader = signed_in(store), signed_in(store, role="reader")
    jobs = [succeeded_job(store, b"code%d" % n, name="bundle.tar.gz")[0] for n in range(3)]
    refused = send(browser, f"/jobs/{jobs[0]}/promote", release="<b>")
    assert refused.status_code == 422 and "is no name for a release" in refused.text
    assert 'value="&lt;b&gt;"' in refused.text and "<b>" not in refused.text
    for job in (*jobs, jobs[2]):
        assert send(browser, f"/jobs/{job}/promote", release=" fraud").location == "/releases/fraud"

    (to,) = re.findall(r'name="to" value="(\d+)"', browser.get("/releases/fraud").text)
    for _ in range(2):
        send(browser, "/releases/fraud/rollback", to=to)

    page = reader.get("/releases/fraud").text
    (link,) = re.findall(r'href="(\S+)">Download the bundle', page)
    assert reader.get(link, follow_redirects=True).data == b"code1"
    assert page.count("Rolled back") == 1 and "Return to version" not in page
    assert "Return to version 3" in browser.get("/releases/fraud@3").text
    of_job = reader.get(f"/jobs/{jobs[2]}").text
    assert ">fraud@3</a>" in of_job and "Promote" not in of_job
    (more,) = re.findall(r'rel="next" href="(.*?)"', reader.get("/releases/fraud?limit=3").text)
    assert reader.get(unescape(more)).text.count("Promoted") == 1


def test_the_jobs_form_takes_a_release_with_its_gates(store):
    browser = signed_in(store)
    store.workers.register("w", HOST, 60)
    succeeded_job(store, b"code")

    def submit(**fields):
        return send(browser, "/models/m/jobs", **{"release": "fraud"} | fields)

    for field, text, words in [
        ("release", "a b", "is no name for a release"),
        ("max_latency_ms", "soon", "is no latency"),
        ("min_speedup", "0", "The lowest speed-up must be above 0"),
    ]:
        refused = submit(**{field: text})
        assert refused.status_code == 422 and words in refused.text
        assert f'value="{text}"' in refused.text
    held = browser.get(submit(max_latency_ms="500us").location).text
    assert "may be 0.5 ms" in held and "fraud was left as it was" in held and "Promote" not in held
    passed = browser.get(submit(max_latency_ms="1", require_verified="on").location).text
    assert ">fraud@1</a>" in passed


def test_a_form_keeps_its_file_name_though_a_colleague_uploads_the_same_bytes(store):
    browser = signed_in(store)
    _, ours, _ = (
        send(browser, "/models", file=(io.BytesIO(relu_model()), name)).location
        for name in ("first.onnx", "ours & co.onnx", "theirs.onnx")
    )
    page = browser.get(ours).text
    assert "also uploaded as <bdi>theirs.onnx" in page

    (action,) = re.findall(r'action="(/models/\S+)"', page)
    (name,) = re.findall(r'name="model_name" value="(.*?)"', page)
    job = send(browser, action, model_name=unescape(name)).location.removeprefix("/jobs/")

    assert store.jobs.get("p", job).model_name == "ours & co.onnx"
