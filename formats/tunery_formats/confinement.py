"""Confines a process that reads users' models, with Linux's Landlock.

It is for a flaw in our checks or in a native parser: the process then has only its job's files.
"""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import landlockpy
from landlockpy import AccessFS, AccessNet, RestrictFlag, Ruleset, Scope

from tunery_formats.installed import libraries

_READ = AccessFS.READ_FILE | AccessFS.READ_DIR | AccessFS.EXECUTE
_CHANGE = AccessFS.READ_FILE | AccessFS.WRITE_FILE | AccessFS.TRUNCATE
_SHARE = _CHANGE | AccessFS.MAKE_REG | AccessFS.REMOVE_FILE
# No links: the parent, which is not confined, reads what is left there.
_OWN = _READ | _SHARE | AccessFS.MAKE_DIR | AccessFS.REMOVE_DIR | AccessFS.REFER
_OF_A_FILE = _CHANGE | AccessFS.EXECUTE | AccessFS.IOCTL_DEV

_PLAIN_DEVICES = [Path("/dev", name) for name in ("null", "zero", "random", "urandom")]
_GPU_DEVICES = ("nv*", "dri", "dxg", "host1x*")
_NOT_GPUS = ("nvme", "nvram")
_SHARED_MEMORY = Path("/dev/shm")
_CAPABILITIES_VERSION_3, _CAP_DAC_OVERRIDE = 0x20080522, 1


@dataclass(frozen=True)
class Confinement:
    """What a process may use, beside the libraries of the system and of Python."""

    folder: Path | None  # Its own, which also becomes its home and its temporary folder.
    inputs: list[Path] = field(default_factory=list)
    software: list[Path] = field(default_factory=list)
    private: list[Path] = field(default_factory=list)  # Left out where they lie among software.
    lock_dir: Path | None = None
    uses_gpu: bool = False
    uses_network: bool = False


def landlock_version() -> int:
    """That of the kernel's interface, or 0 if there is none."""
    try:
        return landlockpy.abi_version()
    except OSError:  # A container's filter forbids the call.
        return 0


def confine(to: Confinement) -> None:
    """For good, and with its children. Call it before any thread starts: each has its own rules."""
    if landlock_version():
        # CUDA talks to its daemons, and to itself, through sockets.
        is_connected = to.uses_network or to.uses_gpu
        with Ruleset(
            handled_fs=~AccessFS.RESOLVE_UNIX if is_connected else None,
            handled_net=AccessNet.NONE if is_connected else None,
            scoped=Scope.SIGNAL if is_connected else Scope.SIGNAL | Scope.ABSTRACT_UNIX_SOCKET,
        ) as rules:
            for path, access in _grants(to):
                with contextlib.suppress(OSError):  # What is missing stays forbidden.
                    rules.allow_path(path, access if path.is_dir() else access & _OF_A_FILE)
            _drop_capabilities()
            rules.restrict(RestrictFlag.TSYNC)
    if to.folder:
        os.environ["HOME"] = os.environ["TMPDIR"] = tempfile.tempdir = str(to.folder)
    sys.dont_write_bytecode = True


def _grants(to: Confinement) -> Iterator[tuple[Path, AccessFS]]:
    private = [path.resolve() for path in to.private]
    yield from _around(private, [*libraries(), *to.software])
    yield from ((path, _READ) for path in to.inputs)
    yield from ((device, _CHANGE) for device in _PLAIN_DEVICES)
    # Landlock itself hides the environment, the memory and the files of other processes.
    yield from ((Path(facts), _READ) for facts in ("/proc", "/sys"))
    if to.folder:
        yield to.folder, _OWN
    if to.lock_dir:
        yield to.lock_dir, AccessFS.READ_DIR | AccessFS.MAKE_DIR
        # For the semaphores of a process that times kernels. It cannot list what else is there.
        if not any(path.is_relative_to(_SHARED_MEMORY) for path in private):
            yield _SHARED_MEMORY, _SHARE
    if to.uses_gpu:
        for device in (each for pattern in _GPU_DEVICES for each in Path("/dev").glob(pattern)):
            if not device.name.startswith(_NOT_GPUS):
                yield device, _OF_A_FILE | AccessFS.READ_DIR
        yield Path("/proc"), _CHANGE  # CUDA names its threads there.


def _around(private: list[Path], paths: Iterable[Path]) -> Iterator[tuple[Path, AccessFS]]:
    """Landlock has no exceptions, so a folder with something private is granted entry by entry."""
    pending, seen = list(paths), set[Path]()
    while pending:
        path = Path(os.path.realpath(pending.pop()))
        if path in seen or path in private or path.name == ".env":
            continue
        seen.add(path)
        with contextlib.suppress(OSError):
            if (path / ".env").is_file() or any(each.is_relative_to(path) for each in private):
                yield path, AccessFS.READ_DIR
                pending += (entry for entry in path.iterdir() if not entry.is_symlink())
            else:
                yield path, _READ


def _drop_capabilities() -> None:
    """With root's, /proc would show other processes' secrets, and all of the memory.

    The one that stays lets root use an installation that belongs to another account.
    """
    c = ctypes.CDLL(None, use_errno=True)
    header, sets = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    c.capget(header, sets)
    kept = sets[0] & 1 << _CAP_DAC_OVERRIDE
    if c.capset(header, (ctypes.c_uint32 * 6)(kept, kept)):  # Effective, and permitted.
        raise OSError(ctypes.get_errno(), "The process cannot give up its capabilities")
