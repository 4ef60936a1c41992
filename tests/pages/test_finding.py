"""Coming back to a model or a job."""

import contextlib
import unicodedata

import pytest
from sqlalchemy import Engine, event

from tests.api.calls import client_of
from tests.pages.reading import links_of, text_of
from tests.pages.test_forms import send, signed_in
from tests.records import record, subject
from tests.stored import CI, HARDWARE, add_model, succeeded_job
from tunery.documents import JobRequest
from tunery_storage.job_rows import Origin


@pytest.fixture
def store(open_store, database_settings):
    return open_store(**database_settings)


def upload(store, model, *names, project="p"):
    add_model(store, project, model)
    for name in names:
        store.models.add_name(project, store.models.get(project, model).document, name)


def job(store, model, name, target="host", project="p", **fields):
    upload(store, model, name, project=project)
    hardware = HARDWARE if target == "host" else HARDWARE.model_copy(update={"label": target})
    request, origin = JobRequest(model=model, target=target, **fields), Origin(model_name=name)
    origin.submitted_by = CI
    return store.jobs.create(project, request, [[]], hardware, "q", origin=origin).id


@contextlib.contextmanager
def counted_queries():
    def note(*_):
        queries.append(None)

    queries = []
    event.listen(Engine, "before_cursor_execute", note)
    yield queries
    event.remove(Engine, "before_cursor_execute", note)


def test_jobs_are_found_by_name_target_state_and_model_on_the_page_and_in_the_api(store):
    jobs = {
        "plain": job(store, "a", "Fraud_v2.onnx"),
        "board": job(store, "a", "fraudXv2.onnx", "board"),
        "accent": job(store, "b", unicodedata.normalize("NFD", "ÉTÉ 100% [1].onnx"), "board"),
        "nul": job(store, "c", "back\\slash.onnx", dtypes={"\0": "int8"}),
    }
    job(store, "a", "fraud.onnx", project="other")
    store.jobs.cancel("p", jobs["board"])
    browser, api = signed_in(store, role="reader"), client_of(store, "p")

    for query, wanted in [
        ({"name": "FRAUD"}, "plain board"),
        ({"name": "d_v"}, "plain"),
        ({"name": "%"}, "accent"),
        ({"name": "été 100% ["}, "accent"),
        ({"name": "k\\s"}, "nul"),
        ({"name": ".*"}, ""),
        ({"target": "host"}, "plain nul"),
        ({"target": HARDWARE.name.upper()}, "plain nul"),
        ({"target": "boa"}, "board accent"),
        ({"model": "a"}, "plain board"),
        ({"name": "fraud", "target": "board", "state": "cancelled"}, "board"),
        ({"name": "fraud", "target": "board", "state": "queued"}, ""),
    ]:
        page = browser.get("/jobs", query_string=query).text
        listed = [each["id"] for each in api.get("/v1/jobs", query_string=query).json["jobs"]]
        assert {name for name in jobs if jobs[name] in page} == set(wanted.split()), query
        assert sorted(listed) == sorted(jobs[name] for name in wanted.split()), query
    assert browser.get("/jobs?name=%00&target=%00&model=%00").status_code == 200
    older = links_of(browser.get("/jobs?name=fraud&limit=1"))["Older jobs"]
    assert (
        jobs["plain"] in browser.get(older).text and "No worker is live" in browser.get(older).text
    )


def test_models_are_listed_by_every_name_with_their_jobs_and_releases(store):
    browser = signed_in(store)
    upload(store, "m", "first.onnx", "<b>second.onnx")
    upload(store, "dead", "spare.onnx")
    upload(store, "theirs", "secret.onnx", project="other")
    jobs = [succeeded_job(store, b"code%d" % n)[0] for n in range(4)]
    for name, place in [("fraud", 0), ("fraud", 1), ("canary", 2)]:
        send(browser, f"/jobs/{jobs[place]}/promote", release=name)
    send(browser, "/releases/fraud/rollback", to="1")

    page = browser.get("/models")

    text, links = text_of(page), links_of(page)
    assert all(words in text for words in ("<b>second.onnx first.onnx", "spare.onnx", "No jobs"))
    assert "canary@1 current fraud@1 current" in text and "secret" not in text
    assert [each in page.text for each in jobs] == [False, True, True, True]
    assert all(each in browser.get(links["All 4 jobs"]).text for each in jobs)
    own = browser.get(links["first.onnx"])
    assert "<h1><bdi>first.onnx" in own.text and "fraud@1" in own.text and jobs[0] in own.text
    found = text_of(browser.get("/models?name=FIRST"))
    assert "second.onnx" in found and "spare" not in found
    assert "No model was uploaded" in browser.get("/models?name=_").text
    assert (
        "first.onnx" in browser.get(links_of(browser.get("/models?limit=1"))["Older models"]).text
    )
    assert links_of(browser.get("/jobs?name=spare"))["spare.onnx"] == "/models/dead"


def test_a_longer_list_takes_no_more_queries(store):
    browser, counts = signed_in(store), []
    for numbers in (range(1), range(1, 8)):
        for n in numbers:
            job(store, f"model{n}", f"{n}.onnx")
            send(browser, f"/jobs/{succeeded_job(store, b'code')[0]}/promote", release=f"r{n}")
            store.record_admin.merge("p", [record(1, 1.0, about=subject(rows=n))])
        with counted_queries() as queries:
            for route in ("/models", "/jobs?target=host", "/releases", "/records"):
                assert browser.get(route).text.count("<tr>") > len(numbers)
        counts.append(len(queries))
    assert counts[0] == counts[1]
