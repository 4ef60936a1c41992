import os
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
