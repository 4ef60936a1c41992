"""What becomes of calibration files, and what is said of a bad one."""

import io
import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.calibration_data import sets
from tests.memory import peak_bytes
from tests.uploads import npz, tarred, written, zipped
from tunery import InputError
from tunery.arrays import read_npz
from tunery.client.calibration_files import calibration_files
from tunery.documents import InputTensor, JobRequest, Model, OpenSize, TensorSpec
from tunery_common.limits import Limits
from tunery_formats.calibration.fitting import check_fit
from tunery_formats.calibration.local import load_calibration
from tunery_formats.calibration.reading import read_calibration
from tunery_formats.calibration.stored import INDEX_FILE, SETS_FILE, unpack_sets
from tunery_formats.shapes import resolve_shape_sets
from tunery_formats.uploads import Upload

X = np.ones((2, 4), "float32")
ROWS = OpenSize(name="rows", typical=2, max=5)


def shape_sets(*shapes):
    return [[InputTensor(name="x", dtype="float32", shape=shape)] for shape in shapes]


@pytest.fixture
def read(tmp_path):
    """In this process. It gives the document, and the folder with what would be stored."""

    def read(files, **limits):
        given, folder = (Path(tempfile.mkdtemp(dir=tmp_path)) for _ in range(2))
        for name, content in files.items():
            (given / name).parent.mkdir(parents=True, exist_ok=True)
            (given / name).write_bytes(content)
        is_archive = len(files) == 1 and next(iter(files)).startswith("packed")
        found = calibration_files(given / next(iter(files)) if is_archive else given)
        uploads = [Upload(name=name, path=path) for name, path in found]
        return read_calibration(uploads, folder, Limits(**limits)), folder

    return read


def rewritten(content):
    """The same values: compressed, big-endian and in Fortran's order."""
    x = np.asfortranarray(np.load(io.BytesIO(content))["x"]).astype(">f4")
    np.savez_compressed(buffer := io.BytesIO(), x=x)
    return buffer.getvalue()


def test_the_id_and_the_order_of_the_sets_follow_from_the_arrays_alone(read):
    files = sets()
    clutter = dict.fromkeys(
        [".DS_Store", "._000.npz", "__MACOSX/a.npz", "Thumbs.db", "README", "labels.npy"], b"?"
    )
    renamed = {f"class{n % 2}/{9 - n}.NPZ": rewritten(c) for n, c in enumerate(files.values())}
    forms = [
        files,
        renamed | clutter,
        files | {"copy.npz": rewritten(files["003.npz"])},
        {"packed.zip": zipped(clutter | renamed)},
        {"packed.tar.gz": tarred(files | clutter)},
    ]

    documents, folders = zip(*map(read, forms), strict=True)

    assert len({each.id for each in documents}) == 1
    assert [(each.sets, each.duplicates) for each in documents[1:3]] == [(8, 0), (8, 1)]
    assert len({tuple(p.read_bytes() for p in unpack_sets(f).values()) for f in folders}) == 1
    assert read(files | {"000.npz": npz(x=X)})[0].id != documents[0].id


def test_the_stored_sets_do_not_tell_when_they_were_uploaded(read):
    with zipfile.ZipFile(read(sets())[1] / SETS_FILE) as stored:
        assert {member.date_time[0] for member in stored.infolist()} == {1980}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"text", "is not an .npz file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (npz(x=X)[:-30], "is cut off"),
        (npz(x=X).replace(X.tobytes(), bytes(32)), "Bad CRC"),
        (npz(x=np.array([{}], object)), "only pickle can load"),
        (npz(x=np.where(np.eye(2, 4), np.nan, X).astype("float32")), "holds NaN in 'x'"),
        (npz(x=X * np.inf), "holds infinity in 'x'"),
        (npz(), "lacks 'x'"),
        (npz(arr_0=X), "lacks 'x', and has 'arr_0', which the model does not take"),
        (npz(x=X, label=1), "has 'label'"),
        (npz(x=X.astype("float64")), "has 'x' as float64, but the model's is float32"),
        (npz(x=X[0]), "but it is float32[4]"),
        (npz(x=np.ones((6, 4), "float32")), "size 6 on axis 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_the_cause(read, content, cause):
    with pytest.raises(InputError) as raised:
        _, folder = read(sets() | {"more/bad.npz": content})
        check_fit(folder / INDEX_FILE, shape_sets([ROWS, 4]))
    assert raised.value.message.startswith("Calibration file 'more/bad.npz' ")
    assert cause in raised.value.message


def test_files_may_differ_in_size_as_long_as_some_set_of_shapes_takes_each(read):
    mask = npz(x=np.full((7, 4), -np.inf, "float32"))
    calibration, folder = read(sets() | {"long.npz": mask, "short.npz": npz(x=X[:1])})
    assert calibration.inputs == [TensorSpec(name="x", dtype="float32", shape=[None, 4])]
    check_fit(folder / INDEX_FILE, shape_sets([ROWS, 4], [7, 4]))
    with pytest.raises(InputError, match=r"'long.npz' does not fit .* do not fit: 'short.npz'"):
        check_fit(folder / INDEX_FILE, shape_sets([2, 4], [3, 4]))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (sets(3), "3 distinct sets. It needs at least 8"),
        ({"packed.npz": npz(x=X)}, "1 distinct set. It needs at least 8, each in an .npz file"),
        (sets(7) | {"copy.npz": sets(1)["000.npz"]}, "7 distinct sets in its 8 files"),
        ({"a.npy": b"", "b.jpg": b"", ".DS_Store": b""}, "only 'a.npy', 'b.jpg'. Calibration"),
        ({"packed.zip": zipped({"cat.jpg": b""})}, "no .npz file in the calibration data, only"),
        ({"packed.tgz": tarred(sets())[:-40]}, "'packed.tgz' is cut off or damaged"),
        ({}, "one .npz file for each set"),
    ],
)
def test_data_that_cannot_be_calibrated_on_says_what_is_wanted(read, files, words):
    with pytest.raises(InputError) as raised:
        read(files)
    assert words in raised.value.message


def test_the_limits_count_all_files_together(read):
    with pytest.raises(InputError, match="TUNERY_MAX_UNPACKED_BYTES"):
        read(sets(), unpacked_bytes=1000)
    with pytest.raises(InputError, match="TUNERY_MAX_ARCHIVE_MEMBERS"):
        read({"packed.zip": zipped(sets())}, archive_members=7)


def test_only_one_set_is_in_memory_at_a_time(read):
    files = sets(64, (256, 256))

    def store_and_unpack():
        assert len(unpack_sets(read(files)[1])) == 64

    assert peak_bytes(store_and_unpack) < sum(map(len, files.values())) / 8


def test_links_are_followed_once_and_what_cannot_be_read_is_named(tmp_path):
    written(tmp_path / "real", sets(1))
    (folder := tmp_path / "given").mkdir()
    (folder / "linked").symlink_to(tmp_path / "real")
    (folder / "loop").symlink_to(folder)
    assert [name for name, _ in calibration_files(folder)] == ["linked/000.npz"]
    os.mkfifo(folder / "pipe.npz")
    with pytest.raises(InputError, match=r"Cannot read .*pipe\.npz"):
        calibration_files(folder)
    (folder / "broken.npz").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"Cannot read .*broken\.npz"):
        calibration_files(folder)


def test_a_program_gets_checked_plain_files_by_the_users_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written(given := Path("given"), {name: rewritten(each) for name, each in sets().items()})
    (scratch := Path("scratch")).mkdir()

    files = load_calibration(given, shape_sets([2, 4]), scratch)

    assert sorted(files) == list(sets())
    for name, path in files.items():
        np.testing.assert_array_equal(read_npz(path)["x"], read_npz(given / name)["x"])


def test_it_fixes_no_size_and_gives_an_mxnet_model_only_its_integer_types(read):
    files = {f"{n}.npz": npz(ids=np.full(3, n, "int32"), x=np.ones(3)) for n in range(8)}
    specs = [TensorSpec(name=name, dtype="float32", shape=None) for name in ("ids", "x")]
    model = Model(id="m", format="mxnet", inputs=specs, outputs=[])
    request = JobRequest(model="m", shapes={"ids": ["?"], "x": [3]})
    ((ids, x),) = resolve_shape_sets(model, request, None, read(files)[0])
    assert (ids.dtype, ids.is_open, x.dtype) == ("int32", True, "float32")
