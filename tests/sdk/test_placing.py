import os
import subprocess
import sys
import threading

import pytest

from tunery.ownership import RECEIPT
from tunery.placing import staged

OLD = {"model.so": "old", "manifest.json": "old", "bundle.tar.gz": "old"}
NEW = {"model.so": "new", "manifest.json": "new"}


def place(folder, files, **options):
    with staged(folder, **options) as staging:
        for name, text in files.items():
            (staging / name).write_text(text)


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.name != RECEIPT}


def test_a_reader_that_has_opened_the_folder_never_sees_two_artifacts_mixed(tmp_path):
    place(folder := tmp_path / "out", OLD)
    folder.chmod(0o750)
    writer = threading.Thread(target=lambda: [place(folder, f) for f in [OLD, NEW] * 100])
    writer.start()
    while writer.is_alive():
        handle, seen = os.open(folder, os.O_RDONLY), set()  # It is never absent.
        for name in NEW:
            try:
                with open(os.open(name, os.O_RDONLY, dir_fd=handle)) as file:  # noqa: PTH123
                    seen.add(file.read())
            except FileNotFoundError:  # That folder has just been exchanged.
                pass
        os.close(handle)
        assert len(seen) <= 1
    assert contents(folder) == NEW and folder.stat().st_mode & 0o777 == 0o750
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("kind", ["with other files", "the working directory", "behind a link"])
def test_what_is_the_users_stays_and_no_stale_bundle_does(kind, tmp_path, monkeypatch):
    place(folder := tmp_path / "out", OLD)
    own = {"notes.txt": "mine"} if kind == "with other files" else {}
    for name, text in own.items():
        (folder / name).write_text(text)
    if kind == "the working directory":
        monkeypatch.chdir(folder)
        folder = type(folder)()
    elif kind == "behind a link":
        (folder := tmp_path / "current").symlink_to("out")

    place(folder, NEW)

    assert contents(folder) == contents(tmp_path / "out") == NEW | own


def test_a_part_of_an_artifact_removes_nothing(tmp_path):
    place(tmp_path, OLD)
    place(tmp_path, {"report.html": "new"}, is_whole=False)
    assert contents(tmp_path) == OLD | {"report.html": "new"}


@pytest.mark.parametrize("own", [{}, {"notes.txt": "mine"}])
def test_the_next_writer_clears_up_after_a_killed_one_but_not_after_a_live_one(own, tmp_path):
    (folder := tmp_path / "out").mkdir()
    for name, text in own.items():
        (folder / name).write_text(text)
    (users := tmp_path / ".tunery-0123456789ab").mkdir()
    script = """import os, pathlib, tunery.placing
with tunery.placing.staged(pathlib.Path("out")) as staging:
    (staging / "model.so").touch()
    os.kill(os.getpid(), 9)"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path)
    assert len(list(tmp_path.rglob("model.so"))) == 1

    with staged(folder) as live:
        (live / "manifest.json").write_text("last")
        place(folder, NEW)

    assert contents(folder) == {"manifest.json": "last"} | own
    assert set(tmp_path.iterdir()) == {folder, users}
