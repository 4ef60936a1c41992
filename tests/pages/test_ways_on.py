"""A browser is never left at a dead end, and a program still gets its problem documents."""

import re
import time

import pytest

from tests.api.calls import assert_problem, client_of
from tests.pages.reading import NOT_FOR_PAGES, links_of, text_of
from tests.pages.test_forms import BROWSER, csrf, send, signed_in
from tests.stored import running_job, succeeded_job
from tunery.documents import JobError
from tunery.errors import ShapeRequiredError, UnavailableError

OURS = {"Origin": "http://localhost"}


@pytest.mark.parametrize("session", ["no tokens", "signed in", "signed out"])
def test_every_error_is_a_page_with_a_way_on(session, store):
    browser = client_of(store) if session == "no tokens" else signed_in(store)
    statuses = {"/nowhere": 404, "/v1/nowhere": 404, "/static/no.css": 404, "/sign-out": 405}
    statuses |= {"/v1/blobs/ab/model.so?expires=1&signature=0": 403}
    statuses |= {"/v1/jobs?limit=0": 422 if session == "no tokens" else 401}
    if session == "signed out":
        send(browser, "/sign-out")
    else:
        statuses |= dict.fromkeys(("/jobs/no", "/models/no", "/releases/no", "/files/ab"), 404)
        statuses |= dict.fromkeys(("/jobs?state=odd", "/models?after=x", "/records?limit=0"), 422)
    for route, status in statuses.items():
        page = browser.get(route, headers=BROWSER)
        assert (page.status_code, page.mimetype) == (status, "text/html"), route
        assert (
            links_of(page)["Go to the start"] == "/" and "Content-Security-Policy" in page.headers
        )
        assert not re.search(NOT_FOR_PAGES, text_of(page)), route
    assert ("Sign out" in browser.get("/nowhere", headers=BROWSER).text) == (session == "signed in")


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Accept": "*/*"},
        {"Accept": "application/json, text/html;q=0.5"},
        {"Accept": "text/html, image/gif, image/jpeg, */*; q=.2", "User-Agent": "Java/17"},
    ],
)
def test_a_program_gets_no_page(headers, store):
    assert_problem(client_of(store).get("/v1/nowhere", headers=headers), 404, "not_found")
    browser = signed_in(store)
    assert_problem(browser.get("/v1/nowhere", headers=headers), 401, "token_required")


def test_an_expired_link_leads_to_its_job(store, monkeypatch):
    job, _ = succeeded_job(store, b"code")
    browser, now = signed_in(store), time.time()
    link = browser.get(f"/jobs/{job}/files/model.so").location
    monkeypatch.setattr(time, "time", lambda: now + 10**4)

    way = links_of(browser.get(link, headers=BROWSER))["Open the file's job"]

    assert browser.get(way).location == f"/jobs/{job}#artifact"
    assert signed_in(store, "other").get(way).status_code == 404
    assert_problem(browser.get(link), 403, "invalid_link")


def test_a_failing_service_offers_to_try_again(store, monkeypatch):
    def fail(*_):
        raise UnavailableError("disk_full", "The disk of TUNERY_HOME is full.")

    browser = signed_in(store)
    monkeypatch.setattr(store.jobs, "page", fail)
    page = browser.get("/jobs?name=a")
    assert page.status_code == 503 and links_of(page)["Try again"] == "/jobs?name=a"
    assert "The service's disk is full." in text_of(page)


def test_a_stale_page_signs_out_and_a_stale_form_leads_back_to_its_page(store):
    job, _ = succeeded_job(store, b"code")
    browser = signed_in(store)
    stale = {"csrf": csrf(browser)}
    send(browser, "/sign-in", token=store.tokens.create("p", "writer")[1])
    for _ in range(2):
        assert browser.post("/sign-out", data=stale, headers=OURS).location == "/sign-in"
        assert browser.get_cookie("tunery_token") is None

    page = {"Referer": f"http://localhost/jobs/{job}"}
    back = browser.post(f"/jobs/{job}/cancel", data=stale, headers=OURS | page).location
    token = {"token": store.tokens.create("p", "writer")[1]}
    assert browser.post(back, data=stale | token, headers=OURS).location == f"/jobs/{job}"


def test_every_link_that_a_reader_gets_works_under_a_path_prefix(store):
    job, _ = succeeded_job(store, b"<h1>m</h1>", name="report.html")
    send(signed_in(store), f"/jobs/{job}/promote", release="fraud")
    browser, root = client_of(store), {"base_url": "https://localhost/ml/tunery"}
    back = browser.get("/releases/fraud@1", **root).location.removeprefix("/ml/tunery")
    token = {"token": store.tokens.create("p", "reader")[1]}
    answer = browser.post(back, data=token, headers={"Sec-Fetch-Site": "same-origin"}, **root)
    assert answer.location == "/ml/tunery/releases/fraud@1"

    seen, waiting = set(), ["/", "/nowhere"]
    while waiting:
        if (route := waiting.pop()) not in seen:
            seen.add(route)
            page = browser.get(route, headers=BROWSER, **root)
            if page.location:
                assert page.location.startswith("https://localhost/ml/tunery/v1/blobs/")
                continue
            assert page.status_code == 200 or route == "/nowhere", route
            assert not re.search("Compile|multipart", page.text.replace("Compiled", ""))
            urls = re.findall(r'(?:href|src|action)="([^#"][^"]*)"', page.text)
            assert all(url.startswith("/ml/tunery/") for url in urls), route
            waiting += [url[10:] for url in links_of(page).values() if not url.startswith("#")]
    assert seen >= {"/models/m", f"/jobs/{job}/report", "/releases/fraud"}
    assert browser.get(f"/jobs/{job}/again", **root).status_code == 403
    for name in ("tunery_token", "tunery_csrf"):
        assert browser.get_cookie(name, path="/ml/tunery").secure
    browser.post("/sign-out", headers={"Sec-Fetch-Site": "same-origin"}, **root)
    assert browser.get_cookie("tunery_token", path="/ml/tunery") is None


def test_a_jobs_error_and_log_have_no_flags(store):
    browser = signed_in(store)
    for message in (
        ShapeRequiredError("It is open.", "x", [1]).message,
        "Check the shapes, or send sample inputs (--sample-inputs).",
        "No device has the key. Start one with `tunery device --key k`.",
    ):
        (lease := running_job(store)).fail(JobError(code="c", message=message))
        text = text_of(browser.get(f"/jobs/{lease.job.id}"))
        assert text.count(message[:11]) == 2 and not re.search(NOT_FOR_PAGES, text)


def test_a_report_links_to_the_job_that_it_was_opened_from(store):
    browser = signed_in(store)
    own = (
        '<h1>m</h1><span id="job" data-id="builder"><a href="http://old/jobs/builder">J</a></span>'
    )
    for content, words in [(own, "Job builder built it"), ("<h1>m</h1>", " UTC")]:
        job, _ = succeeded_job(store, content.encode(), name="report.html")
        page = browser.get(f"/jobs/{job}/report")
        assert links_of(page) == {f"Job {job}": f"/jobs/{job}"} and words in text_of(page)
