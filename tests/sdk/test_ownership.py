"""Which files a new artifact may replace, with artifacts as jobs write them."""

import json
import random
import shutil
from pathlib import Path

import pytest

from tests.compiling import Notebook, packed, source_of
from tests.graphs import Graph
from tests.tar_files import untar
from tests.uploads import written
from tunery import ConflictError, ownership
from tunery.digests import FileDigest
from tunery.documents.manifest import (
    ARTIFACTS,
    BUNDLE,
    MANIFEST,
    NARROWED,
    NARROWED_DATA,
    PARAMS,
    REPORT,
)
from tunery.ownership import RECEIPT
from tunery.placing import check_job_folder, check_output_folder, staged

RELEASES = sorted(Path(__file__).parents[1].glob("releases/*.tar.xz"))


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """The files of three artifacts. The last has no bundle."""

    def files(number):
        graph, folder = Graph(seed=number), tmp_path_factory.mktemp("job")
        y = graph.MatMul(graph.input("x", [2, 8 + number]), graph.weights(8 + number, 4))
        source = source_of(graph.save(folder / "m.onnx", y), graph.values)
        runtime = {"lib/libtvm_runtime.so": folder / "m.onnx"} if number < 2 else None
        return contents(packed(source, folder / "out", Notebook(), runtime=runtime))

    return list(map(files, range(3)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def place(folder, files, only=None):
    with staged(folder, is_whole=only is None) as staging:
        written(staging, {name: files[name] for name in only or files})


def assert_refused(folder, files, *names):
    before = sorted(folder.parent.rglob("*")), contents(folder)
    for attempt in (lambda: check_output_folder(folder), lambda: place(folder, files)):
        with pytest.raises(ConflictError, match="choose another folder") as raised:
            attempt()
        assert {name for name in ARTIFACTS if name in raised.value.message} == set(names)
    assert (sorted(folder.parent.rglob("*")), contents(folder)) == before


@pytest.mark.parametrize("seed", range(4))
def test_any_series_of_whole_and_partial_downloads_works_and_spares_the_users(seed, jobs, tmp_path):
    draw, folder, expected = random.Random(seed), tmp_path / "out", {}
    written(folder, notes := {"notes.txt": b"mine"} if seed % 2 else {})
    for _ in range(40):
        files = draw.choice(jobs)
        only = draw.sample(sorted(files), draw.randint(1, 3)) if draw.random() < 0.8 else None
        place(folder, files, only)
        expected = expected | {name: files[name] for name in only} if only else dict(files)
        found = contents(folder)
        if only:
            found.pop(RECEIPT, None)
        assert found == expected | notes

        name = draw.choice(sorted(expected))
        (folder / name).write_bytes(expected[name] + b"mine")
        with pytest.raises(ConflictError, match=name):
            check_output_folder(folder, [name])
        (folder / name).write_bytes(expected[name])


@pytest.mark.parametrize("name", [n for n in ARTIFACTS if n not in (NARROWED, NARROWED_DATA)])
@pytest.mark.parametrize("kind", ["file", "link", "broken link", "folder"])
def test_what_the_user_has_put_in_the_place_of_ours_is_theirs(name, kind, jobs, tmp_path):
    place(folder := tmp_path / "out", jobs[0])
    ours = (path := folder / name).rename(tmp_path / "moved")
    if kind == "file":
        path.write_bytes(bytes(max(1, ours.stat().st_size)))
    elif kind == "folder":
        path.mkdir()
    else:
        path.symlink_to(ours if kind == "link" else "nowhere")
    assert_refused(folder, jobs[1], name)


@pytest.mark.parametrize("notes", [{}, {"notes.txt": b"mine"}])
def test_a_narrowed_model_goes_with_its_artifact_unless_it_is_the_users(notes, jobs, tmp_path):
    written(folder := tmp_path / "out", notes)
    place(folder, jobs[0] | {NARROWED: b"graph", NARROWED_DATA: b"weights"})
    with pytest.raises(ConflictError, match="is the model to compile"):
        check_job_folder(folder, [folder / NARROWED], may_narrow=False)
    place(folder, jobs[1])
    assert contents(folder) == jobs[1] | notes

    written(folder, own := {NARROWED: b"mine"})
    with pytest.raises(ConflictError, match=NARROWED):
        check_job_folder(folder, [], may_narrow=True)
    check_job_folder(folder, [folder / NARROWED], may_narrow=False)
    place(folder, jobs[0])
    assert contents(folder) == jobs[0] | notes | own


def test_look_alikes_and_edited_copies_are_the_users(jobs, tmp_path):
    written(folder := tmp_path / "own", {PARAMS: b"weights"})
    listing = {"format": 1, "files": {PARAMS: FileDigest.of(folder / PARAMS).model_dump()}}
    written(folder, {MANIFEST: json.dumps(listing, indent=1).encode()})
    assert_refused(folder, jobs[1], PARAMS, MANIFEST)

    for files, edited in [
        (jobs[0], jobs[0][MANIFEST].replace(b'"threads": 1', b'"threads": 7')),
        (jobs[2], jobs[2][MANIFEST].replace(b"{", b'{\n "deployed": true,', 1)),
        (jobs[2], json.dumps(json.loads(jobs[2][MANIFEST]), indent=2).encode()),
    ]:
        shutil.rmtree(folder)
        written(folder, files | {MANIFEST: edited})
        assert_refused(folder, jobs[1], MANIFEST)

    written(folder, jobs[0])
    untar(folder / BUNDLE, tmp_path / "unpacked")
    shutil.make_archive(folder / "bundle", "gztar", tmp_path / "unpacked")
    assert_refused(folder, jobs[1], BUNDLE)


def test_a_users_file_stays_where_the_new_artifact_has_none_of_that_name(jobs, tmp_path):
    place(folder := tmp_path / "out", jobs[0])
    (folder / BUNDLE).write_bytes(b"mine")
    place(folder, jobs[2])
    assert contents(folder) == jobs[2] | {BUNDLE: b"mine"}


@pytest.mark.parametrize("archive", RELEASES, ids=lambda path: path.name)
def test_the_folders_of_earlier_releases_are_ours(archive, jobs, tmp_path):
    untar(archive, tmp_path)
    files = contents(tmp_path / "bundle")
    for number, only in enumerate([files, [BUNDLE], [MANIFEST, PARAMS], [BUNDLE, REPORT]]):
        written(folder := tmp_path / str(number), {n: files[n] for n in only if n in files})
        place(folder, jobs[0])
        assert contents(folder) == jobs[0]


def test_a_lone_file_with_no_receipt_gives_way_only_to_its_like(jobs, tmp_path):
    written(folder := tmp_path / "out", {REPORT: jobs[0][REPORT]})
    assert_refused(folder, jobs[1], REPORT)
    place(folder, jobs[0], [REPORT])
    place(folder, jobs[1], [REPORT])
    assert contents(folder)[REPORT] == jobs[1][REPORT]


@pytest.mark.parametrize("moves", range(1, 6))
def test_a_mixture_that_an_interruption_leaves_is_ours(moves, jobs, tmp_path, monkeypatch):
    written(folder := tmp_path / "out", jobs[2] | {"notes.txt": b"mine"})
    move, left = shutil.move, list(range(moves))

    def interrupted(*paths):
        left.pop()
        move(*paths)

    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(shutil, "move", interrupted)
        place(folder, jobs[0])
    place(folder, jobs[1])
    assert contents(folder) == jobs[1] | {"notes.txt": b"mine"}


def test_an_artifact_that_is_exchanged_during_a_check_is_still_ours(jobs, tmp_path, monkeypatch):
    place(folder := tmp_path / "out", jobs[0])

    def then_another_download(path):
        monkeypatch.undo()
        vouched = ownership.vouched_for(path)
        place(folder, jobs[1])
        return vouched

    monkeypatch.setattr(ownership, "vouched_for", then_another_download)
    check_output_folder(folder)
    assert contents(folder) == jobs[1]
