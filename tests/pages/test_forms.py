"""Who may see the pages and send their forms, and what a form becomes."""

import io
import re
from html import unescape

import pytest

from tests.api.calls import assert_problem, client_of
from tests.records import record
from tests.stored import add_model, new_job, succeeded_job
from tunery.documents import Model, TensorSpec
from tunery_common.record_files import as_line

BROWSER = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
OPEN = {"/sign-in", "/sign-out", "/theme.css"}


def routes(browser, method, model="m", job="j"):
    rules = [r for r in browser.application.url_map.iter_rules() if r.endpoint.startswith("pages.")]
    found = [rule.rule for rule in rules if method in rule.methods]
    return [
        r.replace("<model_id>", model).replace("<job_id>", job).replace("<name>", "model.so")
        for r in found
    ]


def csrf(browser):
    return re.search(r'name="csrf" value="(\w+)"', browser.get("/sign-in").text)[1]


def send(browser, route, headers=None, **fields):
    return browser.post(route, data={"csrf": csrf(browser), **fields}, headers=headers)


def signed_in(store, project="p", role="writer"):
    browser = client_of(store)
    assert send(browser, "/sign-in", token=store.tokens.create(project, role)[1]).status_code == 303
    return browser


def test_from_the_first_token_on_every_page_asks_for_one_until_it_is_revoked(store):
    browser = client_of(store)
    browser.set_cookie("tunery_token", "of-a-service-on-another-port")
    assert browser.get("/").status_code == 200
    token, secret = store.tokens.create("p", "writer")

    def assert_is_signed_out():
        for method in ("GET", "POST"):
            for route in set(routes(browser, method)) - OPEN:
                assert browser.open(route, method=method).location.startswith("/sign-in"), route

    assert_is_signed_out()
    for wrong in ("", secret[:-1], store.tokens.create("p", "monitor")[1]):
        assert send(browser, "/sign-in", token=wrong).status_code == 403
    send(browser, "/sign-in", token=f" {secret}\n")
    cookie = browser.get_cookie("tunery_token")
    assert (cookie.http_only, cookie.same_site) == (True, "Lax")
    assert browser.get("/jobs").status_code == 200 and secret not in browser.get("/").text
    assert_problem(browser.get("/v1/jobs"), 401, "token_required")
    send(browser, "/sign-out")
    assert_is_signed_out()
    send(browser, "/sign-in", token=secret)
    store.tokens.revoke(token.id)
    assert_is_signed_out()


@pytest.mark.parametrize(
    "place", ["//other.example", "/\\other.example", "https://other.example", "/\t/x"]
)
def test_signing_in_leads_back_to_our_own_pages_alone(place, store):
    browser, secret = client_of(store), store.tokens.create("p", "reader")[1]
    back = browser.get("/jobs?state=failed").location
    assert send(browser, back, token=secret).location == "/jobs?state=failed"
    data = {"csrf": csrf(browser), "token": secret}
    assert browser.post("/sign-in", query_string={"next": place}, data=data).location == "/"


@pytest.mark.parametrize("has_tokens", [True, False])
def test_no_form_is_taken_from_another_site_or_session(has_tokens, store):
    project = "p" if has_tokens else "default"
    job = new_job(store, project=project)
    browser, other = (signed_in(store) if has_tokens else client_of(store) for _ in range(2))
    forgeries = [
        ({}, {}),
        ({"csrf": "é"}, {}),
        ({"csrf": csrf(other)}, {}),
        ({"csrf": csrf(browser)}, {"Origin": "http://localhost:3000"}),
        ({"csrf": csrf(browser)}, {"Origin": "null"}),
        ({"csrf": csrf(browser)}, {"Sec-Fetch-Site": "same-site"}),
    ]
    for route in routes(browser, "POST", job=job):
        for fields, headers in forgeries:
            answer = browser.post(route, data=fields, headers=headers)
            assert (answer.status_code, answer.mimetype) == (403, "text/html"), route

    assert store.jobs.count_queued(project) == 1
    assert send(browser, f"/jobs/{job}/cancel", {"Origin": "http://localhost"}).status_code == 303
    assert store.jobs.count_queued(project) == 0


def test_pages_keep_to_the_tokens_project_and_role(store):
    job, _ = succeeded_job(store, b"code")
    reader, stranger = signed_in(store, "p", "reader"), signed_in(store, "other")
    assert reader.get(f"/jobs/{job}/files/model.so", follow_redirects=True).data == b"code"
    assert "multipart" not in reader.get("/").text + reader.get("/models/m").text
    for route in set(routes(reader, "POST", job=job)) - OPEN:
        assert "needs the role writer" in send(reader, route).text
    for route in routes(stranger, "GET", job=job):
        answer = stranger.get(route)
        assert answer.status_code == 404 if route.count("/") > 1 else job not in answer.text


def test_a_form_becomes_one_job_and_a_refused_one_keeps_what_was_typed(store):
    inputs = [TensorSpec(name=name, dtype="float32", shape=None) for name in ("a=b", "c d")]
    store.models.add("p", Model(id="m", format="mxnet", inputs=inputs, outputs=[]), {})
    browser = signed_in(store)
    form = {"shape0": "1x8; 2, 8;", "shape1": "[3]", "dtype1": "int32", "key": "k", "force": "on"}
    form |= {"target": "graviton", "budget": "2m", "threads": "2", "inputs": None}

    def submit(**changes):
        return send(browser, "/models/m/jobs", **form | {"inputs": (io.BytesIO(), "")} | changes)

    faults = {
        "shape0": "is no shape",
        "budget": "no duration",
        "threads": "no number",
        "dtype1": "MXNet has",
    }
    for field, words in faults.items():
        refused = submit(**{field: '"<odd>'})
        assert refused.status_code == 422 and words in refused.text and "<odd>" not in refused.text
        assert 'value=""<odd>"' in unescape(refused.text) and "selected>graviton" in refused.text
    (location,) = {submit().location for _ in range(2)}

    job = store.jobs.get("p", location.removeprefix("/jobs/"))
    assert [[spec.shape for spec in each] for each in job.shape_sets] == [
        [[1, 8], [3]],
        [[2, 8], [3]],
    ]
    assert (job.inputs[1].dtype, job.threads, job.hardware.name) == ("int32", 2, "graviton")
    assert job.request.force and job.request.tuning.budget_s == 120
    unset = submit(budget="").location.removeprefix("/jobs/")
    assert store.jobs.get("p", unset).request.tuning.budget_s is None
    assert 'name="budget" value=""' in browser.get("/models/m").text
    assert "No worker is live" in browser.get(location).text


def test_lists_go_on_page_by_page_with_their_filters(store):
    browser = signed_in(store)
    add_model(store)
    cancelled = {store.jobs.cancel("p", new_job(store)).id for _ in range(5)}
    new_job(store)
    route, seen = "/jobs?state=cancelled&limit=2", []
    while route:
        page = browser.get(unescape(route)).text
        seen += re.findall(r'href="/jobs/(\w+)"', page)
        route = "".join(re.findall(r'rel="next" href="(.*?)"', page))
    assert sorted(seen) == sorted(cancelled)

    lines = (io.BytesIO(as_line(stored := record(1, 1.0)).encode()), "f")
    client_of(store, "p").post("/v1/records/import", data={"file": lines})
    shown = [
        stored.key[:12] in browser.get(f"/records?{q}").text
        for q in ("cpu=", "cpu=no", "pool=true")
    ]
    assert shown == [True, False, False]
    assert browser.get("/jobs?state=odd").status_code == 422
