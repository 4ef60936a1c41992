"""A team's service: nginx with TLS and a path in front of it, and PgBouncer behind it."""

import contextlib
import shutil
import ssl
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest
from playwright.sync_api import expect, sync_playwright
from sqlalchemy import literal, select, text

from benchmarks.service import running_service
from tests.api.calls import client_of
from tests.commands import tunery_command
from tests.documents import example
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.programs import needs
from tests.proxies import Nginx, PgBouncer
from tests.stored import succeeded_job
from tunery import load
from tunery_storage.database import Database

pytestmark = [needs("chromium"), needs("pgbouncer")]


@pytest.fixture(scope="module")
def pgbouncer(postgres):
    with PgBouncer(postgres) as server:
        yield server


@pytest.fixture(scope="module")
def team(tmp_path_factory, certificate, pgbouncer):
    """The variables of a client, and a model of several megabytes with its inputs."""
    manual = example("operating.md#behind-a-proxy"), example("operating.md#behind-a-proxy", 2)
    folder, nginx = tmp_path_factory.mktemp("team"), Nginx(certificate, *manual)
    settings = nginx.new_settings() | pgbouncer.new_settings()
    token = tunery_command(folder / "home", "tokens", "create", **settings).stdout.strip()
    graph = Graph()
    y = graph.MatMul(graph.input("x", [2, 1024]), graph.weights(1024, 1024))
    variables = {"TUNERY_SERVER": nginx.url, "TUNERY_TOKEN": token}
    with running_service(folder / "home", settings) as service, nginx.lead_to(service.url):
        model = graph.save(folder / "m.onnx", y)
        yield variables | {"SSL_CERT_FILE": str(certificate)}, model, graph.values


def test_the_command_and_every_url_of_the_api_work(team, certificate, tmp_path):
    variables, model, inputs = team
    url, options = variables["TUNERY_SERVER"], ["--trials=2", "--release=fraud"]
    done = tunery_command(tmp_path, "compile", model, "-o", tmp_path / "out", *options, **variables)
    assert done.returncode == 0, done.stderr
    assert_matches_onnxruntime(load(tmp_path / "out").run(inputs), model, inputs)

    token = {"Authorization": f"Bearer {variables['TUNERY_TOKEN']}"}
    trust = ssl.create_default_context(cafile=certificate)
    with httpx.Client(base_url=url, verify=trust, headers=token, follow_redirects=True) as http:
        (target,) = http.get("/v1/releases/fraud").json()["targets"]
        bundle = http.get(target["url"], headers={"Range": "bytes=100-"})
        assert bundle.content == (tmp_path / "out/bundle.tar.gz").read_bytes()[100:]
        servers = [server["url"] for server in http.get("/openapi.json").json()["servers"]]
        assert all(
            each.startswith(f"{url}/") for each in (target["url"], str(bundle.url), *servers)
        )
        refused = http.post("/v1/models", files={"file": model.read_bytes()}, auth=("no", "body"))
        assert refused.json()["code"] == "token_required"


def test_a_browser_stays_below_the_path_and_its_cookies_are_secure(team, tmp_path):
    variables, model, _ = team
    url, strays = variables["TUNERY_SERVER"], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(ignore_https_errors=True)
        page.on("request", lambda sent: sent.url.startswith(url) or strays.append(sent.url))
        page.on("response", lambda got: got.status < 400 or strays.append(got.url))

        page.goto(f"{url}/targets")
        page.get_by_label("Token").fill(variables["TUNERY_TOKEN"])
        page.keyboard.press("Enter")
        page.wait_for_url(f"{url}/targets")
        page.goto(url)
        page.locator("input[name=file]").first.set_input_files(model)
        page.get_by_role("button", name="Upload").click()
        page.get_by_role("button", name="Compile").click()
        expect(page.locator("#state")).to_have_text("succeeded", ignore_case=True, timeout=120_000)
        with page.expect_download() as download:
            page.get_by_role("link", name="Download the bundle").click()
        assert load(download.value.path()).inputs[0].name == "x"

        def links():
            return page.locator("a:not([href^='#'])").evaluate_all("all => all.map(a => a.href)")

        seen, waiting = set(), {*links()}
        while waiting:
            seen.add(link := waiting.pop())
            if "/files/" not in link and "/v1/" not in link:
                page.goto(link)
                waiting |= set(links()) - seen
        assert len(seen) > 10 and all(link.startswith(f"{url}/") for link in seen)

        cookies = {(each["secure"], each["path"]) for each in page.context.cookies()}
        assert cookies == {(True, "/tunery")}
        page.goto(f"{url}/jobs")
        page.get_by_role("button", name="Sign out").click()
        page.goto(f"{url}/jobs")
        assert page.url.startswith(f"{url}/sign-in")
    assert strays == []


@pytest.mark.parametrize("root", ["", "/ml/tunery"], ids=["stripped", "passed on"])
def test_no_header_moves_a_link_from_the_public_url(open_store, root):
    store = open_store(TUNERY_PUBLIC_URL="https://ml.example/ml/tunery/")
    job, _ = succeeded_job(store, b"code")
    headers = {"Host": "other.example", "X-Forwarded-Host": "other.example"}
    (file,) = (
        client_of(store, "p")
        .get(f"{root}/v1/jobs/{job}/artifacts", headers=headers)
        .json["artifacts"]
    )
    assert file["url"].startswith("https://ml.example/ml/tunery/v1/blobs/")


def test_a_public_url_opens_no_service_that_has_no_tokens(open_store):
    api = client_of(open_store(TUNERY_PUBLIC_URL="http://localhost/tunery"))
    assert api.get("/v1/jobs").status_code == 200
    assert api.get("/tunery/v1/jobs", headers={"Host": "ml.example"}).json["code"] == "invalid_host"


def test_transactions_keep_nothing_in_a_pooled_session(pgbouncer):
    url, setting = (
        pgbouncer.new_settings()["TUNERY_DATABASE_URL"],
        "SHOW idle_in_transaction_session_timeout",
    )

    def ask(number):
        with database.transaction() as connection:
            return connection.scalar(select(literal(number))), connection.scalar(text(setting))

    with contextlib.closing(Database(url)) as database, ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(100))) == [(number, "20s") for number in range(100)]
    with psycopg.connect(url, autocommit=True) as other:
        assert [other.execute(setting).fetchone() for _ in range(2)] == [("0",)] * 2
