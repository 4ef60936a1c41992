"""The manual's commands, as they are written, against one real service. And its links."""

import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import yaml

from benchmarks.service import environment_for, running_service
from tests.commands import TUNERY, tunery_command
from tests.documents import code_blocks
from tests.graphs import Graph, assert_matches_onnxruntime
from tests.repository import CHECKOUT, snapshot
from tunery_cli.main import tunery

PAGES = [CHECKOUT / "README.md", CHECKOUT / "CHANGELOG.md", *sorted(CHECKOUT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("service")
    token = tunery_command(home, "tokens", "create").stdout.strip()
    with running_service(home) as service:
        yield {"TUNERY_SERVER": service.url, "TUNERY_TOKEN": token}


@pytest.fixture
def shell(server, tmp_path):
    """Its model has nothing to tune, and so takes no budget. After the first job, all are hits."""
    graph = Graph()
    graph.save(tmp_path / "model.onnx", graph.Relu(graph.input("x", [4, 4])))
    np.savez(tmp_path / "x.npz", **graph.values)
    path = {"PATH": f"{TUNERY.parent}:{os.environ['PATH']}"}

    def run(script, **variables):
        environment = environment_for(tmp_path / "home") | path | server | variables
        command = ["bash", "-e", "-c", script]
        return subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    run.inputs = graph.values
    return run


def succeeds(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def python(script):
    return f"{sys.executable} - <<'END'\n{script}END\n"


def test_the_readmes_commands(shell, tmp_path):
    _, commands = code_blocks("../README.md", "sh")
    (script,) = code_blocks("../README.md", "python")
    assert "can compile it" in succeeds(shell(commands + python(script)))
    assert_matches_onnxruntime(
        dict(np.load(tmp_path / "y.npz")), tmp_path / "model.onnx", shell.inputs
    )


@pytest.mark.parametrize(
    "script",
    [
        code_blocks("pipelines.md", "sh")[0],
        code_blocks("from-autotvm.md", "sh")[0],
        python(code_blocks("python.md", "python")[1]),
    ],
    ids=["pipelines", "from-autotvm", "python"],
)
def test_a_pages_example_delivers_an_artifact(script, shell, tmp_path):
    succeeds(shell(script))
    assert len(list((tmp_path / "out").iterdir())) == 7


def test_the_flow_with_curl(shell, tmp_path):
    (script,) = code_blocks("pipelines.md", "bash")
    assert shell(script.replace("<= 50", "<= 0"), PATH=os.defpath).returncode == 3
    refused = shell(script, TUNERY_TOKEN="")
    assert refused.returncode and "token_required" in refused.stderr
    assert not (tmp_path / "bundle.tar.gz").exists()

    succeeds(shell(script, PATH=os.defpath))

    with tarfile.open(tmp_path / "bundle.tar.gz") as bundle:
        assert "model.so" in bundle.getnames()


@pytest.mark.network
def test_the_github_actions_step_installs_a_small_client_and_can_fail(shell, server, tmp_path):
    ((step,),) = map(yaml.safe_load, code_blocks("pipelines.md", "yaml"))
    variables = server | {"TUNERY_REPOSITORY": snapshot(tmp_path / "repository").as_uri()}
    assert step["env"].keys() == variables.keys()

    assert "x ONNX Runtime" in succeeds(shell(step["run"], RUNNER_TEMP=str(tmp_path), **variables))

    assert (tmp_path / "out/bundle.tar.gz").exists()
    installed = {
        path.name.partition("-")[0] for path in tmp_path.glob("tunery/lib/*/*/*.dist-info")
    }
    assert "tunery_client" in installed and not installed & {"tunery", "numpy", "apache_tvm"}
    again = re.sub(r"(python3 -m venv|pip install).*", "", step["run"]).replace("=50", "=1e-9")
    assert shell(again, RUNNER_TEMP=str(tmp_path)).returncode == 3


def without_code(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere_and_every_command_and_flag_exists(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", without_code(page)):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", without_code(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for words in re.findall(r"(?:^|`|\| )tunery ([a-z][^`|#\n]*)", page.read_text(), re.MULTILINE):
        command, words = tunery, words.split()
        while words and hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        flags = {
            flag for option in command.params for flag in (*option.opts, *option.secondary_opts)
        }
        assert set(re.findall(r"--[a-z-]+", " ".join(words))) <= flags


def test_the_readme_leads_to_every_page_and_the_cli_page_has_every_command():
    assert all(str(page.relative_to(CHECKOUT)) in PAGES[0].read_text() for page in PAGES[1:])
    assert all(
        f"tunery {name}" in Path(CHECKOUT, "docs/cli.md").read_text() for name in tunery.commands
    )
