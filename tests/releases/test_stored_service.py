"""A service goes on from a release's home, for the clients of that time."""

import contextlib
import hashlib
import json
import sqlite3
import time

import numpy as np
import pytest

import tunery
from benchmarks.service import running_service
from tests.api.calls import assert_problem, client_of
from tests.api.test_webhooks import SECRET, Receiver, endpoints_file
from tests.commands import wait_for
from tests.devices import preset
from tests.loopback import serving
from tests.releases.archives import FULL, only
from tunery_common.host_cpu import cpu_features
from tunery_common.runtimes import runtime_for

pytestmark = only(FULL)


@pytest.fixture
def answers(saved):
    return json.loads((saved / "answers.json").read_text())


def bearing(token):
    return {"Authorization": f"Bearer {token}"}


def rows_of(saved, query):
    with contextlib.closing(sqlite3.connect(saved / "tunery.db")) as database:
        return database.execute(query).fetchall()


def test_every_table_has_rows_and_the_upgrade_keeps_them(saved, open_store):
    tables = [
        name for (name,) in rows_of(saved, "SELECT name FROM sqlite_master WHERE type='table'")
    ]

    def counts():
        return {name: rows_of(saved, f"SELECT count(*) FROM {name}")[0][0] for name in tables}

    before = counts()
    open_store()
    only_while_tuning = {"tallies", "claims", "offers", "helpers"}
    assert {name for name, count in before.items() if not count} <= only_while_tuning
    assert counts() == before


def test_tokens_keep_their_roles_and_a_revoked_one_stays_out(answers, open_store):
    api, tokens = client_of(open_store()), answers["tokens"]

    def prune(role, **fields):
        body = {"dry_run": True, **fields}
        return api.post("/v1/records/prune", json=body, headers=bearing(tokens[role]))

    assert_problem(prune("revoked"), 401, "invalid_token")
    assert_problem(prune("reader"), 403, "forbidden")
    assert_problem(prune("writer", pool=True), 403, "forbidden")
    assert prune("writer").status_code == prune("operator", pool=True).status_code == 200


def test_a_link_from_before_the_upgrade_works_until_it_expires(answers, open_store, monkeypatch):
    api, links = client_of(open_store()), answers["links"] | answers["speech"]["links"]
    monkeypatch.setattr(time, "time", lambda: answers["time"])
    assert {link: hashlib.sha256(api.get(link).data).hexdigest() for link in links} == links
    monkeypatch.setattr(time, "time", lambda: answers["time"] + 3601)
    assert_problem(api.get(min(links)), 403, "invalid_link")


def test_uploads_keep_their_ids_and_a_repeated_request_gets_its_job(saved, answers, open_store):
    api, speech = client_of(open_store()), answers["speech"]
    api.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {answers['tokens']['writer']}"
    for model, names in speech["uploads"].items():
        paths = [saved / "uploads" / name for name in names]
        files = [
            {"name": p.name, "sha256": hashlib.sha256(p.read_bytes()).hexdigest()} for p in paths
        ]
        assert api.get(f"/v1/models/{model}").status_code == 200
        sent = {"file": [(path.open("rb"), path.name) for path in paths]}
        assert api.post("/v1/models", data=sent).json["id"] == model
        assert api.post("/v1/models/lookup", json={"files": files}).json["id"] == model

    request, key = speech["pinned"]["request"], {"Idempotency-Key": speech["pinned"]["key"]}
    assert api.post("/v1/jobs", json=request, headers=key).json["id"] == speech["pinned"]["job"]
    other = api.post("/v1/jobs", json=request | {"threads": 2}, headers=key)
    assert_problem(other, 422, "idempotency_key_reused")


@pytest.mark.skipif("avx2" not in cpu_features(), reason="They are for x86-64 with AVX2.")
def test_artifacts_with_sets_of_shapes_with_open_sizes_and_from_mxnet_run(saved, answers):
    for name in answers["speech"]["downloads"]:
        model = tunery.load(saved / "downloads" / name)
        runs = sorted(saved.glob(f"downloads/{name}.x*"))
        assert runs
        for path in runs:
            outputs = model.run(dict(np.load(path)))
            expected = np.load(path.with_name(path.name.replace(".x", ".y")))
            assert outputs.keys() == expected.keys()
            for output, values in expected.items():
                np.testing.assert_allclose(outputs[output], values, atol=1e-5)


def test_unfinished_jobs_and_deliveries_go_on_and_a_pin_builds_again(saved, answers, tmp_path):
    unfinished = rows_of(saved, "SELECT state, id FROM jobs WHERE finished_at IS NULL")
    undelivered = dict(rows_of(saved, "SELECT id, body FROM deliveries"))
    assert sorted(state for state, _ in unfinished) == ["queued", "running"]
    receiver, speech, folder = Receiver(), answers["speech"], saved / "downloads/rows"
    pin = (folder / "records.jsonl").read_text()

    with contextlib.ExitStack() as stack:
        endpoint = {"url": stack.enter_context(serving(receiver)), "secret": SECRET}
        settings = {"TUNERY_WEBHOOKS": str(endpoints_file(tmp_path, releases=endpoint))}
        service = stack.enter_context(running_service(saved, settings))
        operator, writer = (
            stack.enter_context(tunery.Client(service.url, token=answers["tokens"][role]))
            for role in ("operator", "writer")
        )
        again = writer.wait(writer.submit(tunery.JobRequest(**speech["pinned"]["request"])).id)
        assert [operator.wait(job).state for _, job in unfinished] == ["succeeded"] * 2
        assert (again.state, again.tuning.reused) == ("succeeded", again.tuning.kernels)
        writer.download(again.id, folder)  # It knows the earlier release's files as its own.

        def delivered():
            return {sent["Webhook-Id"]: body.decode() for _, body, sent in receiver.requests}

        wait_for(lambda: undelivered.items() <= delivered().items())
    assert (folder / "records.jsonl").read_text() == pin


def test_a_runtime_folder_still_serves_its_target(saved):
    files = runtime_for(preset("raspberry-pi-4").named, saved)
    assert files["lib/libtvm_runtime.so"].is_relative_to(saved / "runtimes")
