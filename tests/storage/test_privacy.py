"""No other account can read what Tunery stores, and no shared folder is closed to them."""

import os
import stat

import pytest

from tests.stored import add_model


@pytest.fixture(autouse=True)
def _usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def readable_by_others(folder):
    """The files with content that their modes let another account reach."""
    if not mode(folder) & 0o011:
        return set()
    found = {
        p.name for p in folder.iterdir() if p.is_file() and p.stat().st_size and mode(p) & 0o044
    }
    return found.union(*(readable_by_others(p) for p in folder.iterdir() if p.is_dir()))


def open_up(folder):
    """As the first release left it."""
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def test_a_new_home_is_private_and_so_becomes_an_old_one(open_store, tmp_path):
    home = tmp_path / "share/tunery"
    add_model(open_store(TUNERY_HOME=str(home)), content=b"weights")
    assert (mode(home), mode(home.parent)) == (0o700, 0o755)
    (home / "serve.log").write_text("started")
    open_up(home)
    assert "tunery.db" in readable_by_others(home)
    open_store(TUNERY_HOME=str(home))
    assert mode(home) == 0o700


@pytest.mark.parametrize("sign", ["another folder", "sticky", "home directory"])
def test_a_shared_folder_keeps_its_mode_and_our_files_in_it_are_private(
    open_store, tmp_path, monkeypatch, sign
):
    home = tmp_path / "home"
    add_model(open_store(), content=b"weights")
    (home / "broker.db").write_text("messages")
    (home / "scratch/mine").mkdir()
    (home / "scratch/mine/thesis").write_text("mine")
    if sign == "another folder":
        (home / "public_html").mkdir()
    elif sign == "home directory":
        monkeypatch.setenv("HOME", str(home))
    open_up(home)
    home.chmod(before := 0o1777 if sign == "sticky" else 0o755)

    add_model(open_store(), name="new", content=b"new weights")

    assert mode(home) == before and readable_by_others(home) == {"thesis"}


def test_a_database_and_blobs_outside_the_home_are_private_too(open_store, tmp_path):
    (shared := tmp_path / "shared/db").mkdir(parents=True)
    (shared / "dump.sql").write_text("mine")
    settings = {
        "TUNERY_STORAGE_URL": str(shared.parent),
        "TUNERY_DATABASE_URL": f"sqlite:///{shared / 'tunery.db'}",
    }
    add_model(open_store(**settings), content=b"weights")
    assert readable_by_others(shared.parent) == {"dump.sql"}
    open_up(shared.parent)
    open_store(**settings)
    assert readable_by_others(shared.parent) == {"dump.sql"}
