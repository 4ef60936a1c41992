"""Against a receiver on loopback, which checks signatures with Standard Webhooks' own library."""

import base64
import json
import time

import httpx
import psutil
import pytest
from sqlalchemy import update
from standardwebhooks import Webhook, WebhookVerificationError
from werkzeug import Request, Response

from benchmarks.service import running_service
from tests.api.calls import assert_problem, client_of
from tests.commands import wait_for
from tests.documents import example
from tests.loopback import serving
from tests.stored import HARDWARE, HOST, new_job, succeeded_job
from tunery import InputError
from tunery.documents import JobError
from tunery_api.webhooks.endpoints import read_endpoints
from tunery_api.webhooks.sender import WebhookSender
from tunery_storage import tables
from tunery_storage.leases import PRIVATE_QUEUE

SECRET, NEXT_SECRET = (f"whsec_{base64.b64encode(bytes([n]) * 32).decode()}" for n in (251, 2))


class Receiver:
    def __init__(self):
        self.answers, self.usual, self.requests = [], 204, []

    def __call__(self, environ, start_response):
        request = Request(environ)
        self.requests.append((request.path, request.data, dict(request.headers)))
        answer = self.answers.pop(0) if self.answers else Response(status=self.usual)
        return answer(environ, start_response)

    def events(self, secret=SECRET):
        return [Webhook(secret).verify(body, headers) for _, body, headers in self.requests]


@pytest.fixture
def receiver():
    receiver = Receiver()
    with serving(receiver) as receiver.url:
        yield receiver


def endpoints_file(folder, **entries):
    lines = [
        line
        for name, fields in entries.items()
        for line in (f"[webhooks.{name}]", *(f"{k} = {json.dumps(v)}" for k, v in fields.items()))
    ]
    (path := folder / "webhooks.toml").write_text("\n".join(lines))
    return path


def sender(store, **entries):
    """It sends what is due, after letting so many seconds pass."""
    endpoints = read_endpoints(endpoints_file(store.settings.home, **entries))
    webhook_sender, row = WebhookSender(store.deliveries, endpoints), tables.deliveries.c

    def send(after_s=0):
        earlier = {"due_at": row.due_at - after_s, "created_at": row.created_at - after_s}
        with store.database.transaction() as connection:
            connection.execute(update(tables.deliveries).values(earlier))
        webhook_sender.enqueue()
        time.sleep(0.002)  # SQLite's clock has milliseconds.
        for name in endpoints:
            webhook_sender.deliver(name)

    send.webhook_sender = webhook_sender
    return send


def test_every_way_of_ending_is_sent_once_and_signed(open_store, database_settings, receiver):
    store = open_store(**database_settings, TUNERY_ATTEMPTS="1", TUNERY_LEASE_S="0.001")
    send = sender(store, all={"url": receiver.url, "secret": [SECRET, NEXT_SECRET]})
    api, error = client_of(store, "p"), JobError(code="c", message="It failed: é.")
    api.application.extensions["tunery.webhook_sender"] = send.webhook_sender
    store.workers.register("w", HOST, 60)
    expected = {succeeded_job(store, b"code")[0]: "job.succeeded"}
    expected[hit := api.post("/v1/jobs", json={"model": "m"}).json["id"]] = "job.succeeded"
    assert api.delete(f"/v1/jobs/{hit}").status_code == 204
    expected[store.jobs.cancel("p", new_job(store)).id] = "job.cancelled"
    for end in (lambda lease: lease.fail(error), lambda lease: lease.crash(error), lambda _: None):
        end(lease := store.leases.claim(new_job(store), HARDWARE))
        expected[lease.job.id] = "job.failed"
    store.jobs.cancel("p", new_job(store, queue=PRIVATE_QUEUE))
    new_job(store)
    time.sleep(0.01)
    store.leases.reclaim_expired()

    send()
    send(after_s=3600)

    events = receiver.events()
    assert sorted((e["data"]["id"], e["type"]) for e in events) == sorted(expected.items())
    assert events == receiver.events(NEXT_SECRET)
    last = next(event["data"] for event in events if event["data"]["id"] == lease.job.id)
    assert last == api.get(f"/v1/jobs/{lease.job.id}").json | {"project": "p"}
    (_, body, headers), check = receiver.requests[0], example("pipelines.md#webhooks", 2)
    exec(check, {"secret": SECRET, "body": body, "headers": headers})
    with pytest.raises(WebhookVerificationError):
        exec(check, {"secret": SECRET, "body": body + b" ", "headers": headers})


def test_only_the_operators_endpoints_hear_and_only_of_their_projects(store, receiver, closed_port):
    send = sender(
        store,
        dead={"url": f"http://127.0.0.1:{closed_port}", "secret": SECRET},
        ours={"url": f"{receiver.url}/ours", "secret": SECRET, "projects": ["p"]},
        nobodys={"url": f"{receiver.url}/nobodys", "secret": SECRET, "projects": []},
    )
    receiver.answers = [Response(status=307, headers={"Location": f"{receiver.url}/elsewhere"})]
    for project in ("p", "other"):
        succeeded_job(store, b"code", project)

    send()

    assert [path for path, *_ in receiver.requests] == ["/ours"]
    assert store.deliveries.waiting() == {"dead": 2, "ours": 1}
    api = client_of(store, "p", "operator")
    assert 'tunery_webhooks_waiting{endpoint="dead"} 2' in api.get("/metrics").text
    wanted = {"model": "m", "webhook": receiver.url}
    assert_problem(api.post("/v1/jobs", json=wanted), 422, "invalid_request", "webhook")
    store.deliveries.forget_others(["ours"], older_than_s=-1)
    assert store.deliveries.waiting() == {"ours": 1}


@pytest.mark.parametrize(
    ("answers", "steps"),
    [
        # After so many more seconds, it has been tried so often.
        ([500, 404, 429, 200], [(0, 1), (2, 2), (0, 2), (4, 3), (8, 4), (9999, 4)]),
        ([(503, "600"), 200], [(500, 1), (100, 2), (9999, 2)]),
        ([410], [(9999, 1)]),
        ([500] * 9, [(3 * 86400, 2), (9999, 2)]),
    ],
    ids=["backing off", "retry-after", "gone", "given up"],
)
def test_a_delivery_is_repeated_until_it_is_taken_or_hopeless(answers, steps, store, receiver):
    send = sender(store, all={"url": receiver.url, "secret": SECRET})
    for status, wait in (each if isinstance(each, tuple) else (each, "") for each in answers):
        receiver.answers.append(Response(status=status, headers={"Retry-After": wait}))
    succeeded_job(store, b"code")
    send()
    for seconds, tries in steps:
        send(seconds)
        assert len(receiver.events()) == tries
    assert len({(body, headers["Webhook-Id"]) for _, body, headers in receiver.requests}) == 1
    assert store.deliveries.waiting() == {}


def test_a_delivery_whose_sender_died_is_sent_by_another(store, receiver):
    send = sender(store, all={"url": receiver.url, "secret": SECRET})
    succeeded_job(store, b"code")
    send.webhook_sender.enqueue()
    assert store.deliveries.claim("all", for_s=45)
    send()
    assert receiver.events() == []
    send(after_s=45)
    assert len(receiver.events()) == 1


def test_deliveries_outlast_a_killed_service_as_does_a_job_that_ends_meanwhile(store, receiver):
    home, receiver.usual = store.settings.home, 503
    endpoint = {"url": f"{receiver.url}/a-secret-path", "secret": SECRET}
    settings = {"TUNERY_WEBHOOKS": str(endpoints_file(home, all=endpoint))}
    before, meanwhile = (new_job(store, project="default") for _ in range(2))

    with running_service(home, settings, workers=0) as service:
        httpx.post(f"{service.url}/v1/jobs/{before}/cancel")
        wait_for(lambda: "to be sent again" in service.log.read_text())
        time.sleep(0.5)  # Until it has noted when.
        for process in (own := psutil.Process(service.process.pid), *own.children(recursive=True)):
            process.kill()
    store.jobs.cancel("default", meanwhile)
    receiver.usual, receiver.requests = 200, []
    with running_service(home, settings, workers=0) as service:
        wait_for(lambda: len(receiver.requests) == 2 and not store.deliveries.waiting())

    assert {event["data"]["id"] for event in receiver.events()} == {before, meanwhile}
    assert "a-secret-path" not in service.log.read_text()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (SECRET, "whsec_c2hvcnQ=", "24 to 64"),
        (SECRET, f"{SECRET[:20]} !", "base64"),
        (f'"{SECRET}"', "[]", "secret"),
        ("https://", "file:///", "http://"),
        ("projects", "project", "project"),
        ('["vision"]', '"vision"', "list"),
        ("[webhooks.releases]", "[[webhooks]]", r"\[webhooks.NAME\]"),
        ("[webhooks.releases]", "[webhooks]", r"\[webhooks.NAME\]"),
    ],
)
def test_a_fault_in_the_file_is_named_without_its_secret(old, new, words, tmp_path):
    text = example("pipelines.md#webhooks").replace("whsec_...", SECRET)
    (path := tmp_path / "webhooks.toml").write_text(text)
    assert read_endpoints(path).of("vision") == ["releases"]
    path.write_text(text.replace(old, new))
    with pytest.raises(InputError, match=f"TUNERY_WEBHOOKS.*{words}") as raised:
        read_endpoints(path)
    assert SECRET[6:20] not in str(raised.value)


def test_every_move_of_a_release_is_sent_once_to_its_projects_endpoints(
    open_store, database_settings, receiver
):
    store, endpoint = open_store(**database_settings), {"url": receiver.url, "secret": SECRET}
    send = sender(store, ours=endpoint | {"projects": ["p"]}, other=endpoint | {"projects": ["q"]})
    api, url = client_of(store, "p"), "/v1/releases/fraud"
    api.application.extensions["tunery.webhook_sender"] = send.webhook_sender
    for gates in (None, {"max_latency_ms": 0.1}, None):
        succeeded_job(store, b"code", release="fraud", gates=gates)
    api.post(f"{url}/rollback", json={})
    moves = api.get(f"{url}/history").json["moves"][::-1]
    api.post(f"{url}/prune", json={"keep": 0})
    assert api.delete(url).status_code == 204

    send()
    send(after_s=3600)

    events = [event for event in receiver.events() if event["type"] != "job.succeeded"]
    events.sort(key=lambda event: event["data"]["number"])
    assert [event["type"] for event in events] == [*["release.promoted"] * 2, "release.rolled_back"]
    assert [event["data"] | {"is_pruned": False} for event in events] == [
        move | {"project": "p"} for move in moves
    ]
