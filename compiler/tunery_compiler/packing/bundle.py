"""Writes bundle.tar.gz: the artifact with all that a host needs to run it."""

import gzip
import io
import string
import tarfile
from pathlib import Path
from typing import IO

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tunery.documents import OpenSize
from tunery.documents.manifest import (
    BUNDLE,
    MANIFEST,
    NARROWED,
    NARROWED_DATA,
    PARAMS,
    Graph,
    Manifest,
)
from tunery.ownership import BUNDLED_AT
from tunery_common.runtimes import RuntimeFiles
from tunery_common.versions import ffi_version

_BUNDLED = Path(__file__).with_name("bundled")
_COPIED = {"run.py": "run.py", "cpp/main.cc": "main.cc"}
_RENDERED = {"README.md": "README.md.jinja", "cpp/model.h": "model.h.jinja"}
_MOST_COMPRESSED = 2**24  # Weights shrink by under a tenth, at some 30 MB a second.
_CHUNK = 2**20
_PLAIN = f"{string.ascii_letters}{string.digits} _.:/<|-"


def write_bundle(folder: Path, manifest: Manifest, graph: Graph, runtime: RuntimeFiles) -> None:
    # A host runs no ONNX, and the narrowed model would be a second copy of the weights.
    names = [name for name in manifest.files if name not in (NARROWED, NARROWED_DATA)]
    files = {name: folder / name for name in (*names, MANIFEST)}
    files |= {name: _BUNDLED / source for name, source in _COPIED.items()}
    files |= {f"runtime/{name}": path for name, path in sorted(runtime.items())}
    level = 1 if manifest.files[PARAMS].size < _MOST_COMPRESSED else 0
    with (
        gzip.GzipFile(folder / BUNDLE, "wb", level, mtime=0) as compressed,
        tarfile.TarFile(fileobj=compressed, mode="w", copybufsize=_CHUNK) as archive,
    ):
        for name, text in _texts(manifest, graph).items():
            _add(archive, name, io.BytesIO(text.encode()))
        for name, path in files.items():
            with path.open("rb") as file:
                _add(archive, name, file)


def _add(archive: tarfile.TarFile, name: str, file: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mtime = file.seek(0, io.SEEK_END), BUNDLED_AT
    member.mode = 0o755 if name.endswith(("run.py", ".so")) else 0o644
    file.seek(0)
    archive.addfile(member, file)


def _texts(manifest: Manifest, graph: Graph) -> dict[str, str]:
    templates = Environment(
        loader=FileSystemLoader(_BUNDLED),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters.update(
        c_string=_c_string, c_size=_c_size, npy_type=lambda dtype: np.dtype(dtype).str
    )
    about = {"target": manifest.target, "versions": manifest.versions, "variants": graph.variants}
    about["labels"] = manifest.labels
    texts = {name: templates.get_template(t).render(about) for name, t in _RENDERED.items()}
    return texts | {"requirements.txt": f"apache-tvm-ffi=={ffi_version()}\nnumpy>=2\n"}


def _c_size(size: int | OpenSize) -> str:
    low, high = (size, size) if isinstance(size, int) else (size.min, size.max)
    return f"{{{low}, {'INT64_MAX' if high is None else high}}}"


def _c_string(text: str) -> str:
    """A model's names must stay text in a compiler's eyes, whatever they hold."""
    quoted = (chr(byte) if chr(byte) in _PLAIN else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(quoted)}"'
