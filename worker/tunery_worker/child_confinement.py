"""What the compiler child may use: its job's files, and the software that builds for its target."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Self

from pydantic import BaseModel

from tunery_common.cores import make_lock_dir
from tunery_common.targets import NamedTarget
from tunery_formats.confinement import Confinement
from tunery_formats.installed import importable, toolchain
from tunery_worker.messages import BaseAssignment

if TYPE_CHECKING:  # The child imports this module, and has no settings to read.
    from tunery_common.settings import Settings

_OF_SQLITE = ("", "-wal", "-wal.replaced", "-shm", "-journal")


class ConfinementPaths(BaseModel):
    """The part of it that follows from the worker's settings, which the child does not have."""

    folder: Path
    readable: list[Path]
    private: list[Path]

    @classmethod
    def of(cls, folder: Path, settings: "Settings") -> Self:
        user = Path(os.path.expanduser("~"))  # noqa: PTH111 - `Path.home` can raise.
        private = [settings.home, user, Path(".env"), *filter(None, [settings.webhooks])]
        if "://" not in settings.storage_url:
            private.append(Path(settings.storage_url).expanduser())
        for url in (settings.database_url, settings.broker_url):
            if file := url.partition("sqlite:///")[2].partition("?")[0]:
                private += (Path(file + ending) for ending in _OF_SQLITE)
        return cls(folder=folder, readable=list(settings.readable_paths), private=private)


def confinement_for(assignment: BaseAssignment, paths: ConfinementPaths) -> Confinement:
    target = assignment.target
    with contextlib.suppress(OSError):  # It is reported if a lock is needed.
        make_lock_dir(assignment.lock_dir)
    return Confinement(
        folder=paths.folder,
        inputs=list((assignment.runtime or {}).values()),
        software=[*importable(), *_tools_of(target), *paths.readable],
        private=paths.private,
        lock_dir=assignment.lock_dir,
        uses_gpu=bool(target.hardware.gpu) and target.hardware.is_local,
        uses_network=target.setup.devices is not None,
    )


def _tools_of(target: NamedTarget) -> list[Path]:
    """Beside those in Python's packages."""
    command = list(target.setup.linker)
    if target.hardware.gpu and target.hardware.gpu.api == "cuda":
        command += [target.setup.nvcc or "nvcc", "gcc", "g++"]
    return list(toolchain(command)) if command else []
