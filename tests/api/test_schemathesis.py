"""Requests generated from our OpenAPI document, valid and not, against a real server."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.service import running_service
from tests.stored import HOST, add_model, succeeded_job

EXAMPLES = os.environ.get("API_EXAMPLES", "12")
CHECKS = "not_a_server_error,response_schema_conformance,content_type_conformance,ignored_auth"


@pytest.mark.parametrize(
    "database_settings",
    ["postgresql", "sqlite"],
    indirect=True,
)
def test_no_request_is_a_server_error(open_store, database_settings, tmp_path):
    store = open_store(**database_settings)
    store.workers.register("w", HOST, 3600)
    job, _ = succeeded_job(store, b"code")
    for content in (b"one", b"two"):
        succeeded_job(store, content, name="bundle.tar.gz", release="fraud")
    add_model(store, name="open", shape=["n", 3])
    # So that some requests get past the look-up of what they name.
    (tmp_path / "schemathesis.toml").write_text(
        f'[dictionaries.models]\nvalues = ["m", "open"]\n[dictionaries.jobs]\nvalues = ["{job}"]\n'
        '[dictionaries.releases]\nvalues = ["fraud", "fraud@1"]\n'
        '[dictionaries.targets]\nvalues = ["host"]\n'
        '[dictionaries.files]\nvalues = ["bundle.tar.gz"]\n'
        '[parameters]\n"body.model" = { dictionary = "models", probability = 0.8 }\n'
        '"path.job_id" = { dictionary = "jobs", probability = 0.5 }\n'
        '"body.jobs[*]" = { dictionary = "jobs", probability = 0.8 }\n'
        '"path.name" = { dictionary = "releases", probability = 0.7 }\n'
        '"path.target" = { dictionary = "targets", probability = 0.8 }\n'
        '"path.file" = { dictionary = "files", probability = 0.8 }\n'
    )
    token = store.tokens.create("p", "operator")[1]

    with running_service(store.settings.home, database_settings, workers=0) as service:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{service.url}/openapi.json",
        ]
        command += [f"--checks={CHECKS}", f"--max-examples={EXAMPLES}", "--seed=1", "--no-color"]
        command += [f"--header=Authorization: Bearer {token}", "--suppress-health-check=all"]
        command += ["--phases=coverage,fuzzing", "--generation-database=none"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr
    log = service.log.read_text()
    assert '"status": 201' in log and '"status": 5' not in log
