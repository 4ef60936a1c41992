"""The memory that Linux's control groups allow this process, in either version or a mix of both."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_V1, _V2 = "cgroup", "cgroup2"  # Their file systems.
# For a sandbox that lists no such mount.
_USUAL_MOUNTS = {_V1: "/sys/fs/cgroup/memory", _V2: "/sys/fs/cgroup"}
_UNLIMITED = 2**62  # Version 1 has no word for it, and gives about 2**63.


def memory_limit(root: Path = Path("/")) -> int | None:
    """The least of its group's and of those above it. None if there is none."""
    limits = list[int]()
    for version, group in _memberships(root):
        for top, own in _places(root, version, group):
            for folder in (top / each for each in (own, *own.parents)):
                if version == _V1:
                    texts = _v1_limits(folder, is_own=folder == top / own)
                else:
                    texts = [_read(folder / "memory.max")]
                limits += (int(text) for text in texts if text.isdecimal())
    return min((limit for limit in limits if 0 < limit < _UNLIMITED), default=None)


def _memberships(root: Path) -> Iterator[tuple[str, PurePosixPath]]:
    listed = re.findall(r"(?m)^\d+:([^:]*):(.*)$", _read(root / "proc/self/cgroup"))
    for controllers, path in listed or [("", "/"), ("memory", "/")]:
        if not controllers or "memory" in controllers.split(","):
            yield _V1 if controllers else _V2, PurePosixPath(path)


def _places(root: Path, version: str, group: PurePosixPath) -> Iterator[tuple[Path, PurePosixPath]]:
    """Each mount that has the group, and the group's path in it. A container has only its own."""
    mounts = list(_mounts(root, version))
    found = [
        (point, group.relative_to(shown))
        for shown, point in mounts
        if group.is_relative_to(shown) and ".." not in group.relative_to(shown).parts
    ]
    if not mounts:
        found = [(_USUAL_MOUNTS[version], PurePosixPath(*group.parts[1:]))]
    # If the paths have nothing in common, as across namespaces, the mount's top is all there is.
    for point, own in found or [(point, PurePosixPath()) for _, point in mounts]:
        yield root / point.lstrip("/"), PurePosixPath() if ".." in own.parts else own


def _mounts(root: Path, version: str) -> Iterator[tuple[str, str]]:
    """The group that each shows, and where."""
    for line in _read(root / "proc/self/mountinfo").splitlines():
        place, _, kind = (part.split() for part in line.partition(" - "))
        if kind[:1] == [version] and (version == _V2 or "memory" in kind[-1].split(",")):
            yield _unescaped(place[3]), _unescaped(place[4])


def _v1_limits(folder: Path, is_own: bool) -> list[str]:
    """The statistics also have the limits of groups that are out of sight."""
    if not is_own and _read(folder / "memory.use_hierarchy") == "0":
        return []
    inherited = re.findall(r"(?m)^hierarchical_memory_limit (\d+)", _read(folder / "memory.stat"))
    return [_read(folder / "memory.limit_in_bytes"), *inherited]


def _unescaped(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
