"""Says what a file is, when it is not the model it was meant to be."""

from pathlib import Path

_KNOWN_STARTS = {
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` and send the real file",
    b"<": "an HTML or XML page. Download the raw file, not the page that shows it",
    b"{": "a JSON file. Send an ONNX model",
    b"PK\x03\x04": "a zip archive or a PyTorch checkpoint. Unpack it, or export it to ONNX",
    b"\x1f\x8b": "a gzip archive. Unpack it first",
    b"\x80": "a Python pickle. Export the model to ONNX",
    b"\x89HDF": "an HDF5 file. Convert the model to ONNX",
    # An ONNX file opens with field 1, its IR version.
    b"\x08": "an ONNX model that is cut off or damaged. Copy or export it again",
}


def describe_unreadable(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(256)
    if not start:
        return "empty. Copy or export the model again"
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    for magic, description in _KNOWN_STARTS.items():
        if start.startswith(magic):
            return description
    return "not an ONNX model. Export the model to ONNX and send that file"
