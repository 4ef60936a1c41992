"""Writes bundle.tar.gz: the artifact with all that a host needs to run it."""

import gzip
import io
import tarfile
from pathlib import Path
from typing import IO

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from tunery.documents.manifest import (
    BUNDLE,
    MANIFEST,
    NARROWED,
    NARROWED_DATA,
    PARAMS,
    Graph,
    Manifest,
)
from tunery.native import binding, library
from tunery.ownership import BUNDLED_AT
from tunery_common.runtimes import RuntimeFiles

_BUNDLED = Path(__file__).with_name("bundled")
_MOST_COMPRESSED = 2**24  # Weights shrink by under a tenth, at some 30 MB a second.
_CHUNK = 2**20


def write_bundle(folder: Path, manifest: Manifest, graph: Graph, runtime: RuntimeFiles) -> None:
    # A host runs no ONNX, and the narrowed model would be a second copy of the weights.
    names = [name for name in manifest.files if name not in (NARROWED, NARROWED_DATA)]
    files = {name: folder / name for name in (*names, MANIFEST)}
    files |= {f"runtime/{name}": path for name, path in sorted(runtime.items())}
    files |= (runners := _runners(manifest.target.triple))
    level = 1 if manifest.files[PARAMS].size < _MOST_COMPRESSED else 0
    with (
        gzip.GzipFile(folder / BUNDLE, "wb", level, mtime=0) as compressed,
        tarfile.TarFile(fileobj=compressed, mode="w", copybufsize=_CHUNK) as archive,
    ):
        for name, text in _texts(manifest, graph, bool(runners)).items():
            _add(archive, name, io.BytesIO(text.encode()))
        for name, path in files.items():
            with path.open("rb") as file:
                _add(archive, name, file)


def _runners(triple: str) -> dict[str, Path]:
    """Tunery's runtime and the programs on it. It is for Linux alone."""
    machine, _, system = triple.partition("-")
    if system != "linux-gnu":
        return {}
    return {
        "run.py": _BUNDLED / "run.py",
        "cpp/main.cc": _BUNDLED / "main.cc",
        "cpp/npy.h": _BUNDLED / "npy.h",
        "runtime/binding.py": Path(binding.__file__),
        f"runtime/include/{library.HEADER.name}": library.HEADER,
        f"runtime/lib/{library.NAME}": library.library_for(machine),
    }


def _add(archive: tarfile.TarFile, name: str, file: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size, member.mtime = file.seek(0, io.SEEK_END), BUNDLED_AT
    member.mode = 0o755 if name.endswith(("run.py", ".so")) else 0o644
    file.seek(0)
    archive.addfile(member, file)


def _texts(manifest: Manifest, graph: Graph, has_runners: bool) -> dict[str, str]:
    templates = Environment(
        loader=FileSystemLoader(_BUNDLED),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    about = {"target": manifest.target, "versions": manifest.versions, "variants": graph.variants}
    readme = templates.get_template("README.md.jinja").render(
        about, labels=manifest.labels, has_runners=has_runners
    )
    return {"README.md": readme} | ({"requirements.txt": "numpy>=2\n"} if has_runners else {})
