"""Loads an artifact and runs it."""

import os
import platform
from pathlib import Path

from pydantic import ValidationError

from tunery.documents.manifest import GRAPH, MANIFEST, Graph, Manifest
from tunery.documents.tensors import STRING
from tunery.errors import Document, InputError, TuneryError, invalid_fields
from tunery.native.binding import NativeModel, damage_in
from tunery.native.library import MACHINES, library_for
from tunery.runtime.bundles import as_folder
from tunery.runtime.gpus import prepare_gpu


def load(
    directory: str | os.PathLike[str], *, seed: int | None = None, threads: int | None = None
) -> "CompiledModel":
    """Open an artifact's folder or its bundle.tar.gz, after checking its digests and hardware.

    With a `seed`, its random operators give the same sequence of calls after every load. `threads`
    is the most that one call uses.
    """
    with as_folder(Path(directory)) as folder:
        return CompiledModel(folder, threads, seed)


class CompiledModel(NativeModel):
    """A loaded artifact. Get one from `load`."""

    def __init__(self, folder: Path, threads: int | None, seed: int | None) -> None:
        self.manifest = read_document(folder / MANIFEST, Manifest)
        variants = read_document(folder / GRAPH, Graph).variants
        self._is_open = any(variant.is_open for variant in variants)
        if platform.system() != "Linux" or platform.machine() not in MACHINES:
            message = f"Tunery runs models on Linux, on {' and '.join(MACHINES)}."
            raise InputError("incompatible_artifact", message)
        if self.manifest.target.gpu:
            prepare_gpu(self.manifest.target.gpu)
        super().__init__(library_for(), folder, threads, seed)
        self.shape_sets = [variant.inputs for variant in variants]
        self.output_sets = [
            [
                spec.model_copy(update={"dtype": STRING}) if number in self._strings else spec
                for number, spec in enumerate(variant.outputs)
            ]
            for variant in variants
        ]
        self.inputs, self.outputs = self.shape_sets[0], self.output_sets[0]

    def _error(self, code: str, message: str) -> TuneryError:
        if code == "run_failed" or (code == "out_of_memory" and not self._is_open):
            return TuneryError("run_failed", message)
        return InputError(code, message)


def read_document(path: Path, kind: type[Document]) -> Document:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except ValidationError as error:
        problem = f"is damaged, or from a later Tunery ({invalid_fields(error)})"
    raise InputError("invalid_artifact", damage_in(path, problem))
