"""With no tokens, a real server answers only the account that started it."""

import os
import socket
import subprocess

import httpx
import pytest

from benchmarks.service import running_service
from tests.commands import tunery_command
from tunery_api.peers import account_of, is_from_own_account

OTHER = 54321
ROUTES = ("/v1/jobs", "/", "/healthz", "/openapi.json", "/v1/blobs/x")


def as_another_account(url, *options):
    command = ["curl", "-qsg", "--noproxy", "*", "-w", "\n%{http_code}", *options, url]
    try:
        answer = subprocess.check_output(command, user=OTHER, cwd="/", text=True)
    except OSError as error:
        pytest.skip(f"This process cannot run curl as another account: {error}")
    body, _, status = answer.rpartition("\n")
    return int(status), body


def listening(host):
    try:
        return socket.create_server(
            (host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError:
        pytest.skip(f"This machine has no {host}.")


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_another_account_needs_a_token(tmp_path, host):
    listening(host).close()
    with running_service(tmp_path, workers=0, host=host) as service:
        jobs = f"{service.url}/v1/jobs"
        assert [httpx.get(url).status_code for url in (jobs, service.url)] == [200, 200]
        for route in ROUTES:
            status, body = as_another_account(service.url + route)
            assert status == 403 and "account that started it" in body and "tokens create" in body
        assert as_another_account(jobs, "-H", "Authorization: Bearer guess")[0] == 403
        assert httpx.get(jobs, headers={"X-Forwarded-For": "127.0.0.1"}).status_code == 403

        token = tunery_command(tmp_path, "tokens", "create").stdout.strip()

        assert as_another_account(jobs)[0] == 401
        assert as_another_account(f"{service.url}/healthz")[0] == 200
        proxied = ["-H", f"Authorization: Bearer {token}", "-H", "Via: 1.1 proxy"]
        assert as_another_account(jobs, *proxied)[0] == 200


@pytest.mark.parametrize(
    ("host", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")],
)
def test_only_a_socket_that_is_still_open_has_an_account(host, dialled):
    listening("::1" if ":" in dialled else host).close()
    with listening(host) as listener, listening(host) as bystander:
        server = listener.getsockname()[:2]
        with socket.create_connection((dialled, server[1])) as client:
            accepted, peer = listener.accept()
            assert account_of(peer[:2], server) == os.geteuid()
            client.shutdown(socket.SHUT_WR)
            assert account_of(peer[:2], server) == os.geteuid()
        assert account_of(peer[:2], server) is None
        accepted.close()
        assert account_of(peer[:2], server) is None
        assert account_of(bystander.getsockname()[:2], server) is None


def test_a_server_that_does_not_name_the_peer_admits_nobody():
    environ = {"REMOTE_ADDR": "127.0.0.1", "SERVER_NAME": "localhost", "SERVER_PORT": "80"}
    assert not is_from_own_account(environ)
    assert not is_from_own_account(environ | {"REMOTE_PORT": "1"})
