"""Loads two services, one with ten times the other's tables, by turns."""

import contextlib
import http.client
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import click
import numpy as np
from sqlalchemy import delete, text

from benchmarks.filling import count_rows, fill
from benchmarks.models import MODELS
from benchmarks.servers import Minio, Postgres, Redis, Server, isolate_aws
from benchmarks.service import running_service
from tunery import Client, JobRequest, TuningOptions
from tunery_common.hardware import detect_hardware
from tunery_storage import tables
from tunery_storage.database import Database
from tunery_storage.tokens import Tokens

SIZES = (10_000, 100_000)
_TRIALS = 54  # Three for each of ResNet-18's kernels.
_TURN_S = 2.0


@dataclass(frozen=True)
class Deployment:
    address: str
    token: str
    database: Database
    job_ids: list[str]
    request: str

    def read_status(self, connection: http.client.HTTPConnection) -> None:
        job_id = random.choice(self.job_ids)
        if (job := self._call(connection, "GET", f"/v1/jobs/{job_id}")).get("id") != job_id:
            raise RuntimeError(f"A status read gave no job: {job}")

    def hit_cache(self, connection: http.client.HTTPConnection) -> None:
        job = self._call(connection, "POST", "/v1/jobs", self.request)
        if (job.get("state"), job.get("cache")) != ("succeeded", "hit"):
            raise RuntimeError(f"A request was no hit: {job}")

    def forget_hits(self, since: float) -> None:
        """Each is a job, and the table must keep its size."""
        newer = delete(tables.jobs).where(tables.jobs.c.created_at > since)
        with self.database.transaction() as connection:
            connection.execute(newer.filter_by(project="load"))

    def _call(
        self, connection: http.client.HTTPConnection, method: str, route: str, body: str = ""
    ) -> dict[str, object]:
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        connection.request(method, route, body, headers)
        return json.load(connection.getresponse())


Call = Callable[[Deployment, http.client.HTTPConnection], None]
CALLS: dict[str, Call] = {"status read": Deployment.read_status, "cache hit": Deployment.hit_cache}


@contextlib.contextmanager
def deployed(home: Path, model: Path, servers: list[Server], jobs: int) -> Iterator[Deployment]:
    settings = {name: value for server in servers for name, value in server.new_settings().items()}
    settings["TUNERY_MAX_REQUESTS_PER_S"] = "1e6"
    url = settings.get("TUNERY_DATABASE_URL", f"sqlite:///{home / 'tunery.db'}")
    with contextlib.closing(Database(url)) as database:
        with running_service(home, settings) as service:
            _, token = Tokens(database).create("load", "writer")
            with Client(service.url, token=token) as client:
                upload = client.upload_model(model)
                request = JobRequest(
                    model=upload.id,
                    shapes={upload.inputs[0].name: [1, 3, 224, 224]},
                    tuning=TuningOptions(trials=_TRIALS),
                )
                client.wait(client.submit(request).id)
        job_ids = fill(database, jobs)
        if not database.is_sqlite:  # Or autovacuum does so in the middle of a turn.
            with database.transaction() as connection:
                connection.execute(text("ANALYZE"))
        with running_service(home, settings, workers=0) as service:
            body = request.model_dump_json(exclude_none=True)
            yield Deployment(urlsplit(service.url).netloc, token, database, job_ids, body)


def take_turn(deployment: Deployment, call: Call, clients: int) -> tuple[list[float], float]:
    """Each request's seconds, and requests a second. A client waits for each answer."""
    began, start = time.time(), time.perf_counter()

    def run_client(_: int) -> list[float]:
        times = []
        with contextlib.closing(http.client.HTTPConnection(deployment.address)) as connection:
            while (sent := time.perf_counter()) < start + _TURN_S:
                call(deployment, connection)
                times.append(time.perf_counter() - sent)
        return times

    with ThreadPoolExecutor(clients) as pool:
        times = [each for own in pool.map(run_client, range(clients)) for each in own]
    rate = len(times) / (time.perf_counter() - start)
    deployment.forget_hits(began)
    return times, rate


def compare(deployments: list[Deployment], name: str, clients: int, rounds: int) -> None:
    times, rates = defaultdict[int, list[float]](list), defaultdict[int, list[float]](list)
    for deployment in deployments:
        take_turn(deployment, CALLS[name], clients)  # To warm up.
    for number in range(rounds):
        for index, deployment in list(enumerate(deployments))[:: -1 if number % 2 else 1]:
            seconds, rate = take_turn(deployment, CALLS[name], clients)
            times[index] += seconds
            rates[index].append(rate)
    for index, deployment in enumerate(deployments):
        jobs, records = (count_rows(deployment.database, t) for t in (tables.jobs, tables.records))
        median, p99 = np.percentile(times[index], [50, 99]) * 1000
        ratio = np.median(np.divide(rates[index], rates[0]))
        print(
            f"{name:<13}{jobs:>8,} jobs {records:>10,} records {np.median(rates[index]):6.0f} /s "
            f"({ratio:.2f}x)  median {median:5.1f} ms  p99 {p99:5.1f} ms  of {len(times[index])}"
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--embedded", is_flag=True, help="SQLite and a folder, not PostgreSQL, Redis and S3.")
@click.option("--clients", default=4, type=click.IntRange(1))
@click.option("--rounds", default=15, type=click.IntRange(1))
def main(embedded: bool, clients: int, rounds: int) -> None:
    isolate_aws()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tunery-benchmark-")))
        servers = [stack.enter_context(kind()) for kind in (Postgres, Redis, Minio) if not embedded]
        model = MODELS["resnet18"](folder).path
        deployments = [
            stack.enter_context(deployed(folder / str(n), model, servers, n)) for n in SIZES
        ]
        print(f"{detect_hardware().cpu}, {clients} clients.")
        for name in CALLS:
            compare(deployments, name, clients, rounds)


if __name__ == "__main__":
    main()
