import io
import re

import pytest

from tests.api.calls import assert_problem, client_of
from tests.records import record
from tests.stored import HOST, add_model, succeeded_job
from tunery.documents import Calibration, Pin, Samples
from tunery_common.record_files import as_line

OPEN = {"/healthz", "/readyz", "/openapi.json"}


def routes(api, name="x"):
    for rule in api.application.url_map.iter_rules():
        is_page = rule.endpoint.startswith(("pages.", "static"))  # tests/pages has those.
        if not (is_page or rule.rule in OPEN or rule.rule.startswith("/v1/blobs")):
            for method in rule.methods - {"OPTIONS", "HEAD"}:
                yield method, re.sub("<.*?>", name, rule.rule)


def import_record(api, query=""):
    lines = io.BytesIO(as_line(record(1, 1.0)).encode())
    return api.post(f"/v1/records/import{query}", data={"file": (lines, "f")})


def test_from_the_first_token_on_every_route_asks_for_one(store, api):
    assert api.get("/v1/jobs").status_code == 200
    token, secret = store.tokens.create("p", "operator")
    headers = {"Authorization": f"Bearer {secret}"}
    assert api.get("/v1/jobs", headers=headers | {"Host": "tunery.example"}).status_code == 200

    store.tokens.revoke(token.id)

    for method, route in routes(api):
        assert_problem(api.open(route, method=method), 401, "token_required")
        assert_problem(api.open(route, method=method, headers=headers), 401, "invalid_token")
    assert api.get("/v1/jobs").headers["WWW-Authenticate"] == "Bearer"
    assert [api.get(route).status_code for route in OPEN] == [200] * len(OPEN)


def test_a_secret_is_stored_nowhere(store):
    secret = store.tokens.create("p", "reader")[1].rpartition("_")[2]
    files = [path for path in store.settings.home.rglob("*") if path.is_file()]
    assert files and not any(secret.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("role", ["reader", "writer", "operator", "monitor"])
def test_a_role_opens_its_routes_and_no_others(store, role):
    api = client_of(store, "p", role)
    for method, route in routes(api):
        if route == "/metrics":
            is_allowed = role in ("monitor", "operator")
        else:
            is_allowed = role in ("writer", "operator") or (role, method) == ("reader", "GET")
        assert (api.open(route, method=method).status_code != 403) == is_allowed, route


def test_only_an_operator_changes_the_pool_and_everyone_reads_it(store):
    writer, operator = client_of(store, "p"), client_of(store, "ops", "operator")
    assert_problem(import_record(writer, "?pool=true"), 403, "forbidden")
    assert import_record(operator, "?pool=true").json["added"] == 1
    assert_problem(writer.post("/v1/records/prune", json={"pool": True}), 403, "forbidden")
    assert writer.post("/v1/records/prune", json={"keep": 0}).json["removed"] == 0
    assert writer.get("/v1/records/export?pool=true").text == as_line(record(1, 1.0))
    assert operator.post("/v1/records/prune", json={"pool": True, "keep": 0}).json["removed"] == 1


def test_every_answer_to_a_project_is_the_same_whatever_another_has(store):
    ours, theirs = client_of(store, "p"), client_of(store, "other")
    store.workers.register("w", HOST, 60)
    job, _ = succeeded_job(store, b"code", project="other")
    store.samples.add("other", Samples(id="m", inputs=[]), {})
    store.pins.add("other", Pin(id="m", records=0), {})
    store.calibrations.add("other", Calibration(id="m", sets=8, inputs=[]), {})
    import_record(theirs)

    def answers(name):
        calls = [*routes(ours, name), ("POST", "/v1/jobs")]
        responses = [ours.open(route, method=verb, json={"model": name}) for verb, route in calls]
        return [(r.status_code, r.text.replace(f"'{name}'", "NAME")) for r in responses]

    assert answers(job) == answers("m") == answers("nothing")
    for kind in ("jobs", "models", "samples", "calibrations", "pins"):
        assert ours.get(f"/v1/{kind}").json[kind] == [] != theirs.get(f"/v1/{kind}").json[kind]
    assert ours.get("/v1/records/export").text == "" and import_record(ours).json["added"] == 1
    add_model(store, "p")
    caches = [api.post("/v1/jobs", json={"model": "m"}).json["cache"] for api in (theirs, ours)]
    assert caches == ["hit", "miss"]


@pytest.mark.parametrize(
    ("headers", "peer", "code"),
    [
        ({"Host": "127.0.0.1:8000"}, "127.0.0.1", None),
        ({"Host": "[::1]:8000", "Origin": "http://[::1]:8000"}, "::1", None),
        ({"Host": "LocalHost"}, "::ffff:127.0.0.1", None),
        ({"Host": "pages.example:8000"}, "127.0.0.1", "invalid_host"),
        ({"Host": "localhost.pages.example"}, "127.0.0.1", "invalid_host"),
        ({"Host": "127.0.0.1.pages.example"}, "127.0.0.1", "invalid_host"),
        ({"Origin": "https://pages.example"}, "127.0.0.1", "invalid_origin"),
        ({"Origin": "http://localhost:3000"}, "127.0.0.1", "invalid_origin"),
        ({"Origin": "null"}, "127.0.0.1", "invalid_origin"),
        ({"X-Forwarded-For": "127.0.0.1"}, "192.0.2.1", "not_local"),
        *(
            ({name: ""}, "127.0.0.1", "forwarded")
            for name in ("Forwarded", "Via", "X-Forwarded-Proto", "X-Real-IP", "True-Client-IP")
        ),
    ],
)
def test_with_no_tokens_only_this_machines_own_programs_are_answered(api, headers, peer, code):
    for route in ("/v1/jobs", "/openapi.json"):
        response = api.get(route, headers=headers, environ_base={"REMOTE_ADDR": peer})
        assert (response.status_code, response.json.get("code")) == (403 if code else 200, code)
