import gzip
import unicodedata
from functools import partial

import onnx
import pytest

from tests.graphs import small_cnn
from tests.mxnet_models.cases import CASES
from tests.uploads import read, stored, tarred, written, zipped
from tunery.errors import InputError
from tunery_formats import archives

PACKERS = {
    "m.zip": zipped,
    "M.TAR.GZ": tarred,
    "m.tar": partial(tarred, compression=""),
    "m.tar.xz": partial(tarred, compression="xz"),
    "a download without a suffix": tarred,
}


@pytest.fixture(params=["onnx", "mxnet"])
def files(request, tmp_path):
    if request.param == "mxnet":
        case = CASES["module"]
        return {
            "Größe 1-SYMBOL.JSON": case.symbol.read_bytes(),
            "模型.Params": case.params.read_bytes(),
        }
    path, _ = small_cnn(tmp_path / "Mé 1.ONNX")
    onnx.save(onnx.load(path, "protobuf"), path, save_as_external_data=True, location="Poids é")
    return {name: (tmp_path / name).read_bytes() for name in (path.name, "Poids é")}


@pytest.mark.parametrize("name", PACKERS)
def test_an_archive_with_a_folder_and_clutter_is_the_same_model(name, files, tmp_path):
    members = {
        "my model/": b"",
        "my model/README.md": b"# Model",
        "my model/.DS_Store": b"\0\0\0\1Bud1",
        "my model/config.json": b'{"classes": 10}',
    }
    for inner, content in files.items():
        members[unicodedata.normalize("NFD", f"my model/{inner}")] = content  # As macOS has it.
        members[f"__MACOSX/my model/._{inner}"] = members[f"my model/._{inner}"] = b"\0\5\26\7"
    archive = written(tmp_path / "packed", {name: PACKERS[name](members)})
    assert stored(read(*archive)) == stored(read(*written(tmp_path / "clean", files)))


def test_files_may_be_compressed_one_by_one(files, tmp_path):
    packed = {f"{name}.gz": gzip.compress(content) for name, content in files.items()}
    clean = read(*written(tmp_path / "clean", files))
    assert stored(read(*written(tmp_path / "packed", packed))) == stored(clean)


@pytest.mark.parametrize("pack", [zipped, tarred])
@pytest.mark.parametrize("name", ["../left", "a/../../left", "..\\left", "{folder}/left"])
def test_a_member_never_leaves_the_uploads_folder(pack, name, tmp_path):
    archive = written(tmp_path / "in", {"m": pack({name.format(folder=tmp_path): b"x"})})
    with pytest.raises(InputError, match="lies outside it"):
        read(*archive)
    assert not list(tmp_path.rglob("left"))


def test_a_link_is_not_followed(tmp_path):
    path, _ = small_cnn(tmp_path / "m.onnx")
    with pytest.raises(InputError, match="as a link"):
        read(*written(tmp_path, {"m.tgz": tarred({"m.onnx": str(path)})}))


@pytest.mark.parametrize("name", ["m.zip", "M.TAR.GZ", "m.tar.xz"])
def test_an_archive_that_is_cut_off_says_so(name, files, tmp_path):
    whole = PACKERS[name](files)
    for length in (10, len(whole) // 2, len(whole) - 4):
        with pytest.raises(InputError, match="cut off or damaged"):
            read(*written(tmp_path, {name: whole[:length]}))


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"folder/": b""}, "holds no file"),
        ({"a.onnx": b"", "b.onnx": b""}, "which of 'a.onnx', 'b.onnx'"),
        ({f"{n}.txt": b"" for n in range(10_001)}, "too many members"),
    ],
)
def test_an_archive_without_one_model_says_why(members, words, tmp_path):
    with pytest.raises(InputError, match=words):
        read(*written(tmp_path, {"m.zip": zipped(members)}))


@pytest.mark.parametrize("pack", [zipped, tarred, lambda files: gzip.compress(*files.values())])
def test_unpacking_is_bounded(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_BASE_BYTES", 2**20)
    with pytest.raises(InputError, match="far more than its size"):
        read(*written(tmp_path, {"m": pack({"m.onnx": bytes(2**23)})}))
    assert sum(path.stat().st_size for path in tmp_path.rglob("member*")) < 2**21
