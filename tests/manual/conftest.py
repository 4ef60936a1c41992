import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.service import environment_for, running_service
from tests.commands import TUNERY, tunery_command
from tests.graphs import Graph


class Shell:
    """A reader's terminal, in a folder with `model.onnx` and its inputs in `x.npz`.

    The model has nothing to tune, so no example spends its budget.
    """

    def __init__(self, folder, variables):
        self.folder = folder
        path = {"PATH": f"{TUNERY.parent}:{os.environ['PATH']}"}
        self.environment = environment_for(folder / "home") | path | variables
        graph = Graph()
        image = graph.input("image", [1, 3, 224, 224])
        self.model = graph.save(folder / "model.onnx", graph.Relu(image, output="result"))
        self.inputs = graph.values
        np.savez(folder / "x.npz", **self.inputs)

    def attempt(self, script, **variables):
        return subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self.folder,
            env=self.environment | variables,
            capture_output=True,
            text=True,
        )

    def run(self, script, **variables):
        """It must succeed. Returns what it printed."""
        done = self.attempt(script, **variables)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def python(self, script, interpreter=sys.executable):
        return self.run(f"{interpreter} - <<'END'\n{script}\nEND")

    def install(self, name, *requirements):
        """Makes an environment for a program that Tunery does not depend on. Returns its `bin`."""
        uv, place = f"{sys.executable} -m uv --quiet", self.folder / name
        self.run(f"{uv} venv --python={sys.executable} {place}")
        self.run(f"{uv} pip install --python={place} {' '.join(requirements)}")
        return place / "bin"


@pytest.fixture(scope="session")
def server_home(tmp_path_factory):
    return tmp_path_factory.mktemp("service")


@pytest.fixture(scope="session")
def server(server_home):
    """The variables with which a client reaches one real service."""
    token = tunery_command(server_home, "tokens", "create", "--role=operator").stdout.strip()
    with running_service(server_home) as service:
        yield {"TUNERY_SERVER": service.url, "TUNERY_TOKEN": token}


@pytest.fixture
def shell(server, tmp_path):
    """Its commands work on the shared service, where most jobs are cache hits."""
    return Shell(tmp_path, server)


@pytest.fixture
def local_shell(tmp_path):
    """Its commands work on a home of their own."""
    return Shell(tmp_path, {})
