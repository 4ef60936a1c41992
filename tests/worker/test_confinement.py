"""Real jobs, in which Landlock alone keeps the compiler from files that the test has made."""

import json
import socket
import subprocess
import sys

import numpy as np
import pytest

import tunery
from tests.commands import tunery_command
from tests.documents import adapted, example, exported
from tests.external_data import VALUES, adding_model
from tests.graphs import Graph
from tunery_formats.confinement import landlock_version

pytestmark = pytest.mark.skipif(not landlock_version(), reason="This kernel has no Landlock.")

# Python runs these in each process of a command.
OLDER_KERNEL = """
import landlockpy
landlockpy._syscall.abi_version = lambda: {}
"""
NO_CHECKS = """
import sys
if {"tunery_worker.child", "tunery_formats.reader", "inspect"} & set(sys.orig_argv):
    from tunery_formats import onnx_files
    onnx_files.all_tensors = lambda model: []
if {"tunery_worker.child", "inspect"} & set(sys.orig_argv):
    import onnx_ir
    onnx_ir.external_data.set_base_dir = lambda graph, folder: None
"""
TRYING = """
import json, os, socket, sys
from pathlib import Path
if os.environ["TRIED_IN"] in sys.orig_argv:
    from tunery_formats import confinement
    def confine(to, original=confinement.confine):
        with open(os.environ["OUTCOMES"], "w") as report:
            outcomes = {"threads": len(os.listdir("/proc/self/task"))}
            original(to)
            for name, action in json.loads(os.environ["ACTIONS"]).items():
                try:
                    exec(action)
                    outcomes[name] = "done"
                except PermissionError:
                    outcomes[name] = "denied"
            json.dump(outcomes, report)
    confinement.confine = confine
"""


def hooked(folder, *sources):
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text("".join(sources))
    return {"PYTHONPATH": str(folder)}


def compile_layer(folder, *options, **variables):
    graph = Graph()
    path = graph.save(
        folder / "m.onnx", graph.MatMul(graph.input("x", [8, 8]), graph.weights(8, 8))
    )
    arguments = ["compile", path, "-o", folder / "out", "--trials=2", "--threads=1", *options]
    return tunery_command(folder / "home", *arguments, **variables)


@pytest.mark.parametrize("has_landlock", [True, False])
def test_a_path_that_every_check_misses_is_not_read(tmp_path, has_landlock):
    VALUES.tofile(tmp_path / "private")
    path, out = adding_model(tmp_path / "m.onnx", tmp_path / "private"), tmp_path / "out"
    np.savez(tmp_path / "x.npz", x=(zeros := np.zeros(4, np.float32)))
    np.savez(tmp_path / "y.npz", y=VALUES)
    samples = [f"--sample-inputs={tmp_path}/x.npz", f"--sample-outputs={tmp_path}/y.npz"]
    hooks = hooked(tmp_path / "hooks", NO_CHECKS, "" if has_landlock else OLDER_KERNEL.format(0))

    done = tunery_command(tmp_path / "home", "compile", path, "-o", out, *samples, **hooks)

    if has_landlock:
        assert done.returncode and "Permission denied" in done.stderr and not out.exists()
        inspected = tunery_command(tmp_path / "home", "inspect", path, **hooks)
        assert "Permission denied" in inspected.stderr
    else:  # So the model does reach the file, and jobs run on such a kernel.
        assert tunery.load(out).run({"x": zeros})["y"].tolist() == VALUES.tolist()


def test_a_model_that_weaker_checks_let_in_is_refused_by_its_job(tmp_path):
    path = adding_model(tmp_path / "m.onnx", tmp_path / "private")
    hooks = hooked(tmp_path / "hooks", NO_CHECKS.replace("tunery_worker.child", "nothing"))
    done = tunery_command(tmp_path / "home", "compile", path, "-o", tmp_path / "out", **hooks)
    assert done.returncode == 2 and "starting" in done.stderr and "no place inside" in done.stderr


@pytest.mark.parametrize(
    ("process", "version"),
    [("tunery_worker.child", None), ("tunery_worker.child", 1), ("tunery_formats.reader", None)],
)
def test_a_process_has_its_own_files_and_no_others(tmp_path, process, version):
    """The home and a .env lie in a folder of the import path, as they may in a checkout."""
    project, user = tmp_path / "project", tmp_path / "user"
    (other_job := project / "home/scratch/other").mkdir(parents=True)
    user.mkdir()
    files = [project / ".env", other_job / "model", user / "notes", tmp_path / "elsewhere"]
    for file in files:
        file.write_text("private")
    files += [project / "home/tunery.db", project / "home/blobs/signing.key"]
    sleeping = [sys.executable, "-c", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen(sleeping, stdin=subprocess.PIPE) as neighbour,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        files += [f"/proc/{neighbour.pid}/environ", f"/proc/{neighbour.pid}/root{files[2]}"]
        denied = {str(file): f"Path('{file}').read_bytes()" for file in files}
        denied["plant a module"] = f"Path('{project}/planted.py').touch()"
        denied["leave a link"] = f"(to.folder / 'link').symlink_to('{files[0]}')"
        if (version or landlock_version()) >= 6:
            denied["connect"] = f"socket.create_connection({listener.getsockname()})"
            denied["signal"] = f"os.kill({neighbour.pid}, 0)"
        allowed = {
            "write": "(to.folder / 'own').write_text('own')",
            "see no secret": "assert b'hunter' b'2' not in Path('/proc/self/environ').read_bytes()",
        }
        done = compile_layer(
            project,
            *(["--target=host", "--target=metal"] if version else []),
            **hooked(project, TRYING, OLDER_KERNEL.format(version) if version else ""),
            HOME=str(user),
            SERVICE_PASSWORD="hunter2",
            TRIED_IN=process,
            ACTIONS=json.dumps(denied | allowed),
            OUTCOMES=str(tmp_path / "outcomes"),
        )
    assert done.returncode == 0, done.stderr
    expected = {"threads": 1} | dict.fromkeys(denied, "denied") | dict.fromkeys(allowed, "done")
    assert json.loads((tmp_path / "outcomes").read_text()) == expected


def test_doctor_says_where_the_kernel_lacks_landlock(tmp_path):
    hooks = hooked(tmp_path / "hooks", OLDER_KERNEL.format(0))
    done = tunery_command(tmp_path / "home", "doctor", "--json", **hooks)
    (finding,) = (each for each in json.loads(done.stdout) if each["check"] == "confinement")
    assert done.returncode == 0 and finding["status"] == "warning"
    assert "no Landlock" in finding["detail"]


def test_a_targets_linker_has_its_installation_and_what_the_operator_adds(tmp_path):
    for name in ("kit/bin", "kit/lib", "sysroot", "licences", "wrappers"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "needed").touch()
    (linker := tmp_path / "kit/bin/link").write_text(
        f"#!/bin/sh -e\ncat {tmp_path}/kit/lib/needed ${{1#--sysroot=}}/needed\n"
        f'cat {tmp_path}/licences/needed\nshift\nexec g++ "$@"\n'
    )
    (wrapper := tmp_path / "wrappers/link").write_text(f'#!/bin/sh\nexec {linker} "$@"\n')
    for script in (linker, wrapper):
        script.chmod(0o755)
    (targets := tmp_path / "targets.toml").write_text(
        f"[targets.own]\ncpu = 'x86-64'\nlinker = ['{wrapper}', '--sysroot={tmp_path}/sysroot']"
    )
    settings = {"TUNERY_TARGETS": str(targets)}

    refused = compile_layer(tmp_path, "--target=own", **settings)
    assert "licences/needed" in refused.stderr and "TUNERY_READABLE_PATHS" in refused.stderr

    ours = {"/opt/vendor/licences": tmp_path / "licences", "/srv/cost-models": "/absent"}
    settings |= exported(adapted(example("service.md#confinement"), ours))
    done = compile_layer(tmp_path, "--target=own", **settings)
    assert done.returncode == 0, done.stderr
