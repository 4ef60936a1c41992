"""A service of real processes, with gates at which a job waits to be harmed."""

import contextlib
import io
import itertools
import json
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
from sqlalchemy import func, select

import tunery
from benchmarks.service import environment_for, running_service
from tests.commands import TUNERY, wait_for
from tests.graphs import Graph, assert_matches_onnxruntime
from tunery_storage import tables
from tunery_storage.database import Database

LEASE_S = 4
CHILD = "tunery_worker.child"

_widths = itertools.count(8)


def _stop(worker, log):
    worker.terminate()
    try:
        worker.wait(90)
    except subprocess.TimeoutExpired:
        worker.send_signal(signal.SIGABRT)  # It writes where each thread is.
        worker.wait()
        pytest.fail(f"A worker did not stop:\n{log.read_text()[-6000:]}")


class Rig(contextlib.ExitStack):
    def __init__(self, folder, **settings):
        super().__init__()
        self.folder, self.gates, self.logs, self.token = folder, folder / "gates", [], ""
        self.gates.mkdir()
        self.settings = {
            "PYTHONPATH": str(Path(__file__).with_name("hooks")),
            "GATES": str(self.gates),
            "TUNERY_LEASE_S": str(LEASE_S),
            "TUNERY_LOCK_DIR": str(folder / "locks"),
            **settings,
        }

    def serve(self, name="home", workers=1, **options):
        """The newest API is the one that the rig calls."""
        service = running_service(self.folder / name, self.settings, workers, **options)
        self.service = self.enter_context(service)
        # With no retries, a request would fail on an idle connection that gunicorn is just closing.
        fresh = httpx.HTTPTransport(limits=httpx.Limits(max_keepalive_connections=0))
        client = tunery.Client(self.service.url, token=self.token, transport=fresh, retry_s=0)
        self.client = self.enter_context(client)
        self.logs.append(self.service.log)
        return self.service

    def start_worker(self, name, home=None, **settings):
        self.logs.append(log := self.folder / f"{name}.log")
        environment = environment_for(home or self.folder / name) | self.settings | settings
        environment["PYTHONFAULTHANDLER"] = "1"
        with log.open("ab") as file:
            worker = subprocess.Popen([TUNERY, "worker"], env=environment, stderr=file)
        self.callback(_stop, worker, log)
        return worker

    def get(self, route):
        headers = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return httpx.get(f"{self.service.url}{route}", headers=headers, timeout=60)

    def new_request(self, layers=1, **tuning):
        """For a model that no job has met."""
        graph, width = Graph(), 8
        y = graph.input("x", [8, width])
        for layer in range(layers):
            depth, width = width, next(_widths)
            y = graph.MatMul(graph.Relu(y) if layer else y, graph.weights(depth, width))
        self.model, self.inputs = graph.save(self.folder / f"m{width}.onnx", y), graph.values
        model = self.client.upload_model(self.model).id
        return tunery.JobRequest(model=model, threads=1, tuning={"tuner": "random", **tuning})

    def submit(self, **tuning):
        return self.client.submit(self.new_request(**tuning)).id

    def close_gates(self, *names):
        for name in names:
            (self.gates / f"{name}.reached").unlink(missing_ok=True)
            (self.gates / name).touch()

    def reach(self, name):
        """The process that waits there."""
        mark = self.gates / f"{name}.reached"
        return psutil.Process(int(wait_for(lambda: mark.exists() and mark.read_text())))

    def open_gate(self, name):
        (self.gates / name).unlink()

    def processes(self, word=""):
        """The rig's own, orphans too, that have such an argument."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                is_meant = any(word in argument for argument in process.cmdline())
                if is_meant and process.environ().get("GATES") == str(self.gates):
                    found.append(process)
        return found

    def records(self):
        self.client.export_records(lines := io.BytesIO())
        entries = map(json.loads, lines.getvalue().splitlines())
        return {(e["key"], e["template"], str(e["knobs"])) for e in entries if "knobs" in e}

    def events(self, **fields):
        lines = (line for log in set(self.logs) for line in log.read_text().split("\n")[:-1])
        return [event for event in map(json.loads, lines) if fields.items() <= event.items()]

    def ended(self, job_id):
        return wait_for(lambda: (job := self.client.job(job_id)).finished and job)

    def builds_of(self, job_id):
        url = self.settings.get("TUNERY_DATABASE_URL", f"sqlite:///{self.home / 'tunery.db'}")
        (library,) = (a for a in self.client.artifacts(job_id) if a.name == "model.params")
        digest = tables.builds.c.document["files", "model.params", "sha256"].as_string()
        with contextlib.closing(Database(url)) as database, database.transaction() as connection:
            return connection.scalar(select(func.count()).where(digest == library.sha256))

    @property
    def home(self):
        return self.folder / "home"

    def assert_is_tidy(self):
        def leftovers():
            homes = [self.home, *self.folder.glob("*/")]
            folders = [f for h in homes for f in (*h.glob("scratch/*"), *h.glob("blobs/.put-*"))]
            return folders + self.processes(CHILD)

        with contextlib.suppress(AssertionError):
            wait_for(lambda: not leftovers(), 30)
        assert leftovers() == []

    def assert_has_recovered(self, job_id, measured=frozenset(), results=1):
        """What must hold after every fault."""
        job = self.ended(job_id)
        assert job.state == "succeeded", job.error
        self.assert_is_tidy()
        assert self.builds_of(job_id) == results
        assert measured <= self.records()
        self.client.download(job_id, self.folder / job_id)
        outputs = tunery.load(self.folder / job_id).run(self.inputs)
        assert_matches_onnxruntime(outputs, self.model, self.inputs)
        return job
