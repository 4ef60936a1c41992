"""Says what a file is, from its first bytes."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import AnyStr

from tunery_common.text_files import open_text

ZIP_STARTS = (b"PK\x03\x04", b"PK\x05\x06")
PARAMS_START = (0x112).to_bytes(8, "little")
ONNX_START = b"\x08"  # Field 1, the IR version.

_START = 4096
_PYTORCH = "a PyTorch file. Export the model with torch.onnx.export"
_TENSORFLOW = "a TensorFlow or Keras model. Convert it to ONNX with tf2onnx"
_PLACEHOLDERS = {
    r"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` and send the real file",
    r"(?i)\s*<(!doctype|html|head|body|\?xml|!--|error)": (
        "an HTML or XML page. Download the raw file, not the page that shows it"
    ),
}
_OTHER_FORMATS = {
    rb"\x80\x02\x8a\x0al\xfc\x9cF": _PYTORCH,
    rb"\x80[\x02-\x05]": "a Python pickle, such as PyTorch saves. Export the model to ONNX",
    rb"\x89HDF": "an HDF5 file, such as Keras saves. Convert the model to ONNX with tf2onnx",
    rb"....TFL3": "a TensorFlow Lite model. Convert it to ONNX with tf2onnx",
    # A SavedModel: its version, then a graph whose header has a version or a list of operators.
    rb"\x08\x01\x12[\x80-\xff]*[\x00-\x7f]\x0a[\x80-\xff]*[\x00-\x7f][\x0a\x12\x22]": _TENSORFLOW,
    # A frozen graph: a node with a name and an operator.
    rb"\x0a[\x80-\xff]*[\x00-\x7f]\x0a.[ -~]+\x12.[A-Z]": _TENSORFLOW,
    rb'....\x00{4}\{"': "a safetensors file, which holds weights alone. Export the model to ONNX",
    rb"GGUF": "a GGUF file. Export the model to ONNX",
    rb"PK\x03\x04|\x1f\x8b": "an archive or a PyTorch file. Unpack it, or export the model to ONNX",
    rb"7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd": "packed with 7-Zip, RAR or zstd. Use zip or tar.gz",
}
_FOREIGN_MEMBERS = {
    "data.pkl": _PYTORCH,
    "archive_format": _PYTORCH,
    "saved_model.pb": _TENSORFLOW,
    "model.weights.h5": _TENSORFLOW,
}


def start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_START)


def is_symbol(path: Path) -> bool:
    return bool(re.match(r'\s*\{.*?"(nodes|arg_nodes)"\s*:', _first_text(path), re.DOTALL))


def describe_placeholder(path: Path) -> str | None:
    """What a failed download or checkout has left in a file's place, if it is that."""
    if not start_of(path):
        return "empty. Copy or export it again"
    return _first_match(_PLACEHOLDERS, _first_text(path))


def describe_unreadable(path: Path, otherwise: str) -> str:
    return describe_placeholder(path) or _first_match(_OTHER_FORMATS, start_of(path)) or otherwise


def describe_foreign_members(names: Sequence[str]) -> str | None:
    """What an archive is, if it is another framework's model and holds none of ours."""
    if any(name.lower().endswith((".onnx", ".params")) for name in names):
        return None
    found = (_FOREIGN_MEMBERS.get(PurePosixPath(name).name) for name in names)
    return next(filter(None, found), None)


def _first_text(path: Path) -> str:
    with open_text(path, errors="replace") as file:
        return file.read(_START)


def _first_match(descriptions: dict[AnyStr, str], start: AnyStr) -> str | None:
    matching = (text for form, text in descriptions.items() if re.match(form, start, re.DOTALL))
    return next(matching, None)
