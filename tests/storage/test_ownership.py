"""A blob store belongs to one database."""

import contextlib
import re
import shutil
import sqlite3

import pytest

from tests.commands import tunery_command
from tests.stored import add_model, put, write_object
from tunery.digests import FileDigest
from tunery.errors import InputError, UnavailableError
from tunery_storage.blobs import FolderBlobs
from tunery_storage.blobs.protocol import OWNER_FILE
from tunery_storage.garbage import collect_garbage


@pytest.fixture
def open_database(open_store, storage_settings, tmp_path):
    """By its name. All have the same storage."""
    return lambda name: open_store(
        TUNERY_DATABASE_URL=f"sqlite:///{tmp_path / name}", **storage_settings
    )


def refused():
    return pytest.raises(InputError, match="belongs to another database")


def test_a_second_database_is_refused_and_a_copy_is_not(open_database, tmp_path):
    first = open_database("first")
    with refused():
        open_database("second")
    weights = add_model(first, content=b"weights")
    with (
        contextlib.closing(sqlite3.connect(tmp_path / "first")) as original,
        contextlib.closing(sqlite3.connect(tmp_path / "copy")) as copy,
    ):
        original.backup(copy)
    assert open_database("copy").files.are_sound([weights])


def test_an_empty_database_does_not_take_blobs_that_have_no_owner_file(open_database):
    first = open_database("first")
    add_model(first, content=b"weights")
    write_object(first, OWNER_FILE, None)
    with refused():
        open_database("second")
    assert first.blobs.read_owner() is None
    assert open_database("first").blobs.read_owner()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"], ids=["Notepad", "PowerShell"])
def test_the_refusal_says_how_to_hand_the_storage_over(open_database, encoding):
    first = open_database("first")
    weights = add_model(first, content=b"weights")
    first.models.delete("p", "m")
    with refused() as caught:
        open_database("second")

    typed = re.search(r"\{.*\}", caught.value.message)[0] + "\r\n"
    write_object(first, OWNER_FILE, typed.encode(encoding))

    add_model(second := open_database("second"), content=b"weights")
    for action in (lambda: collect_garbage(first, None), lambda: put(first, b"more")):
        with refused():
            action()
    assert second.files.are_sound([weights])


@pytest.mark.parametrize("content", [b"", b"{}", b"\xff"])
def test_a_damaged_owner_file_frees_nothing(open_store, content):
    write_object(open_store(), OWNER_FILE, content)
    with refused() as caught:
        open_store()
    caught.match(f"no id in UTF-8 JSON in its {OWNER_FILE}")


def test_other_files_are_no_obstacle_and_are_never_collected(open_database):
    first, stray = open_database("first"), "ab" * 32
    foreign = ["notes.txt", "db/dump.sql", f"cd/{stray}", f"nested/ab/{stray}", ".put-mine/file"]
    for name in foreign:
        write_object(first, name, b"theirs")
    write_object(first, OWNER_FILE, None)
    store = open_database("second")
    write_object(store, f"ab/{stray}", b"theirs")
    add_model(store, content=b"weights")

    assert collect_garbage(store, 0).blobs == 1

    assert list(store.blobs.names()) == [stray]
    assert store.blobs.stamp(FileDigest(sha256=stray, size=6)).startswith("6 ")
    assert all(write_object(store, name, None) for name in foreign)


def test_a_store_that_was_away_at_the_start_is_asked_before_it_is_written(
    open_store, monkeypatch, tmp_path
):
    def away(_):
        raise UnavailableError("storage_unavailable", "It is away.")

    open_store()
    with monkeypatch.context() as patch:
        patch.setattr(FolderBlobs, "read_owner", away)
        second = open_store(TUNERY_DATABASE_URL=f"sqlite:///{tmp_path / 'second'}")
    with refused():
        put(second, b"weights")


def test_gc_is_refused_but_tokens_need_no_storage(store, tmp_path):
    other = {"TUNERY_DATABASE_URL": f"sqlite:///{tmp_path / 'second'}"}
    done = tunery_command(store.settings.home, "gc", **other)
    assert done.returncode == 2 and "another database" in done.stderr
    shutil.rmtree(blobs := store.settings.home / "blobs")
    assert tunery_command(store.settings.home, "tokens", "create", **other).returncode == 0
    assert not blobs.exists()
