import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tunery.scratch import scratch_folder, sweep

USER = """
import pathlib, sys
from tunery.scratch import scratch_folder
with scratch_folder(pathlib.Path(sys.argv[1]), "job-") as folder:
    (folder / "file").touch()
    print(flush=True)
    sys.stdin.read()
"""


def test_a_folder_is_swept_once_its_process_is_dead_and_nothing_else_is(tmp_path):
    (kept := tmp_path / "kept").mkdir()
    (link := tmp_path / "job-link").symlink_to(kept)
    command = [sys.executable, "-c", USER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as user:
        user.stdout.readline()
        sweep(tmp_path, "job-")
        assert list(tmp_path.glob("job-*/file"))
        user.kill()
    sweep(tmp_path, "job-")
    assert set(tmp_path.iterdir()) == {kept, link}


def test_a_sweep_leaves_what_others_made_whatever_its_name(tmp_path):
    with scratch_folder(tmp_path, "upload-") as ours:
        pass
    (tmp_path / "kept").mkdir()
    ours.symlink_to("kept")
    names = ["kept", "upload-20240101", "a.0123abcd", f"{ours.name} copy", ".put-x", "caf\udce9"]
    for name in names:
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "thesis").touch()
    sweep(tmp_path)
    assert {path.parent.name for path in tmp_path.glob("*/thesis")} == {*names, ours.name}


def test_no_sweep_takes_a_folder_that_is_being_made(tmp_path):
    def use_and_sweep(_):
        with scratch_folder(tmp_path, "") as folder:
            sweep(tmp_path)
            (folder / "file").touch()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use_and_sweep, range(300)))
    assert not list(tmp_path.iterdir())
