import json

import pytest
from click.testing import CliRunner

from benchmarks.service import running_service
from tests.commands import tunery_command, wait_for
from tests.stored import add_model, succeeded_job
from tunery import Client, TuneryError
from tunery_cli.main import tunery


def run(*arguments):
    done = CliRunner().invoke(tunery, arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_tokens_are_created_listed_and_revoked(store):
    assert (run("tokens", "list"), json.loads(run("tokens", "list", "--json"))) == ("", [])
    first = run("tokens", "create", "--project=vision", "--name=[b]nightly").strip()
    second = json.loads(run("tokens", "create", "--role=reader", "--json"))
    found = store.tokens.find(first)
    assert (found.project, found.role, second["project"]) == ("vision", "writer", "default")

    listed = run("tokens", "list") + run("tokens", "list", "--json")
    assert listed.count("[b]nightly") == 2 and first not in listed and second["token"] not in listed

    run("tokens", "revoke", second["id"])
    assert store.tokens.find(first) and not store.tokens.find(second["token"])
    assert found.id in run("tokens", "revoke", first) and not store.tokens.find(first)


@pytest.mark.parametrize("arguments", [("revoke", "nobody"), ("create", "--project=*")])
def test_a_bad_token_command_changes_nothing(store, arguments):
    with pytest.raises(TuneryError):
        run("tokens", *arguments)
    assert not store.tokens.were_ever_made()


def test_gc_deletes_jobs_only_past_a_retention_that_was_asked_for(store, monkeypatch):
    succeeded_job(store, bytes(2048))
    assert run("gc") == "Removed 0 jobs, 0 uploads and 0 files (0 bytes).\n"
    monkeypatch.setenv("TUNERY_RETENTION_S", "0.001")
    assert run("gc", "--dry-run") == "Would remove 1 jobs, 1 uploads and 1 files (2 KiB).\n"
    assert json.loads(run("gc", "--older-than=30d", "--json"))["jobs"] == 0
    assert json.loads(run("gc", "--json")) == {"jobs": 1, "uploads": 1, "blobs": 1, "bytes": 2048}


def test_the_service_removes_deleted_files_by_itself_also_after_a_restart(store):
    home, token = store.settings.home, store.tokens.create("p", "writer")[1]
    job, build = succeeded_job(store, b"code")
    kept, weights = (
        add_model(store, name=name, content=name.encode()) for name in ("kept", "gone")
    )
    store.jobs.delete("p", job)

    with (
        running_service(home, {"TUNERY_GC_GRACE_S": "1"}, workers=0) as service,
        Client(service.url, token=token) as client,
    ):
        wait_for(lambda: not store.blobs.path(build.files["model.so"].sha256).exists())
        client.delete_model("gone")
        wait_for(lambda: not store.blobs.path(weights.sha256).exists())

    assert store.files.are_sound([kept])


def test_with_no_tokens_serve_refuses_every_address_but_loopback(tmp_path):
    done = tunery_command(tmp_path, "serve", "--host=0.0.0.0", "--port=0", "--workers=0")
    assert done.returncode == 2 and "tunery tokens create" in done.stderr
