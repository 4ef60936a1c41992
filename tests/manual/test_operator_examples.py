"""The examples for those who run a service. Hosts and ports become this test's own, on loopback."""

import contextlib
import json
import re
import shlex

import pytest

from benchmarks.servers import PROGRAMS
from tests.commands import tunery_command, wait_for
from tests.devices import BOARD, Process
from tests.documents import adapted, example, exported
from tests.repository import CHECKOUT

# Compose checks the flags, and the file with the example's `.env`. No container is started: `run`
# gives its arguments to the image's entry point, on the home of the service that is already up.
DOCKER = """
docker() {
  [ "$1" = compose ]
  shift
  "$COMPOSE" "${@:1:3}" --help > /dev/null
  "$COMPOSE" --env-file .env --file "$COMPOSE_FILE" config --format json > compose.json
  if [ "$1" = run ]; then
    jq --exit-status ".services.$4" compose.json > /dev/null
    TUNERY_HOME=$SERVER_HOME tunery "${@:5}"
  fi
}
"""


@pytest.fixture
def start(tmp_path):
    """Starts a line of an example that runs until it is stopped."""
    with contextlib.ExitStack() as stack:

        def start(line, variables):
            command = shlex.split(line, comments=True)
            process = Process(command, tmp_path / f"{line.split()[1]}.log", **variables)
            stack.callback(process.kill)
            return process

        yield start


def verification_in(folder):
    return json.loads((folder / "manifest.json").read_text())["verification"]


@pytest.mark.network
def test_a_team_service_is_set_up_backed_up_and_restored(
    local_shell, start, postgres, redis, minio, tmp_path
):
    shell, ours = local_shell, postgres.new_settings() | redis.new_settings() | minio.new_settings()
    exports, _, commands = example("operating.md#set-up").partition("\n\n")
    theirs = exported(exports)
    for name, url in theirs.items():
        assert url.partition(":")[0] == ours[name].partition(":")[0]
    shell.environment |= exported(adapted(exports, {theirs[n]: ours[n] for n in theirs}))
    shell.environment["TUNERY_S3_ENDPOINT"] = minio.endpoint
    create, serve, work = adapted(commands, {"0.0.0.0": "127.0.0.1 --port 0"}).splitlines()

    token = shell.run(create).strip()
    api, _ = start(serve, shell.environment), start(work, shell.environment)
    url = wait_for(lambda: re.search(r"listening on (http://[\d.:]+)", api.log.read_text()))[1]
    compile_ = f"tunery compile model.onnx -o out --json --server {url}"
    job = json.loads(shell.run(compile_, TUNERY_TOKEN=token))

    path = f"{shell.install('aws', 'awscli')}:{PROGRAMS}:{shell.environment['PATH']}"
    tools = {"PATH": path, "AWS_ENDPOINT_URL": minio.endpoint}
    shell.run(example("operating.md#postgresql-and-s3"), **tools)
    shell.environment |= postgres.new_settings() | minio.new_settings()
    shell.run(example("operating.md#postgresql-and-s3", 2), **tools)

    shell.run(f"tunery download {job['id']} -o restored")
    assert (tmp_path / "restored/model.so").read_bytes() == (tmp_path / "out/model.so").read_bytes()


def test_the_steps_for_containers_with_no_engine(local_shell, server, server_home, tmp_path):
    """`tests/test_containers.py` follows the Dockerfile."""
    theirs = "http://127.0.0.1:8000"
    script = adapted(example("operating.md#in-containers"), {theirs: server["TUNERY_SERVER"]})
    local_shell.run(
        f"shopt -s inherit_errexit\n{DOCKER}{script}",
        COMPOSE=str(PROGRAMS / "docker-compose"),
        COMPOSE_FILE=str(CHECKOUT / "compose.yaml"),
        SERVER_HOME=str(server_home),
    )

    services = json.loads((tmp_path / "compose.json").read_text())["services"]
    (port,) = services["api"]["ports"]
    assert f"http://{port['host_ip']}:{port['published']}" == theirs
    assert len(services["postgres"]["environment"]["POSTGRES_PASSWORD"]) == 32
    assert len(services["minio"]["environment"]["MINIO_ROOT_PASSWORD"]) == 32
    assert verification_in(tmp_path / "out")["status"] == "passed"


def test_a_token_is_created_listed_and_revoked(local_shell, tmp_path):
    def stored():
        (token,) = json.loads(tunery_command(tmp_path / "home", "tokens", "list", "--json").stdout)
        return token

    create, list_, revoke = example("operating.md#tokens").splitlines()
    secret = local_shell.run(create).strip()
    listed, token = local_shell.run(list_), stored()
    assert token["id"] in listed and "release pipeline" in listed and secret not in listed

    local_shell.run(adapted(revoke, {"ID": token["id"]}))
    assert stored()["revoked_at"] and not token["revoked_at"]


def test_a_dry_collection_leaves_recent_jobs_out(shell, server_home):
    shell.run("tunery compile model.onnx -o out")
    said = shell.run(example("operating.md#deleting-and-retention"), TUNERY_HOME=str(server_home))
    assert said.startswith("Would remove 0 jobs, 0 uploads")


def test_a_board_behind_a_tracker_verifies_a_job(local_shell, start, tmp_path):
    shell = local_shell
    track, offer, compile_ = example("targets.md#devices").splitlines()
    tracker = start(adapted(track, {"10.0.0.2": "127.0.0.1 --port 0"}), shell.environment)
    on_board = {
        "tunery": f"{BOARD / 'python'} -m tunery_cli",
        "10.0.0.2:9190": tracker.address,
        "10.0.0.31": "127.0.0.1",
    }
    device = start(adapted(offer, on_board), {"QEMU_CPU": "cortex-a72"})
    (targets := tmp_path / "targets.toml").write_text(
        f'[targets.raspberry-pi-4]\ntracker = "{tracker.address}"\ncores = 1'
    )
    address = str(device.address)

    shell.run(compile_, TUNERY_TARGETS=str(targets))

    verification = verification_in(tmp_path / "out")
    assert (verification["status"], verification["device"]) == ("passed", address)
