"""The size that an open one typically has: the samples', or a guess from names and positions."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from tunery.documents import SizeRange
from tunery_formats.size_names import Axis

_Role = Literal["batch", "total", "cache", "channels", "side", "audio", "length", "depth", "row"]

_STRIDE = 32  # Most networks for images halve their sides five times.
_USUAL: dict[_Role, int] = {
    "batch": 1,
    "channels": 3,
    "cache": 16,
    "length": 32,
    "total": 32,
    "depth": 32,  # Each side of a volume.
    "side": 224,
    "row": 512,
    "audio": 16000,
}
# In a size's name. The first role that matches counts.
_WORDS: dict[_Role, str] = {
    "batch": r"batch|^(n|b|bs|bsz)$",
    "total": r"total|past.*\+|\+.*past",
    "cache": r"past|cache",
    "channels": r"channel",
    "side": r"height|width",
    "length": r"seq|len|token|time|frame|step|row|node|edge|point|box",
}
_AUDIO = r"audio|wav|speech|pcm|signal|samples|input_values"
_RECURRENT_STATE = r"state|(.*_)?[hc][\d_]*"


def typical_sizes(
    sizes: Mapping[str, Sequence[Axis]],
    ranges: Mapping[str, SizeRange],
    sampled: Mapping[Axis, int],
) -> dict[str, int]:
    """By name, each within its range."""
    has_batch = any(a.index == 0 and a.shape[1:] for axes in sizes.values() for a in axes)
    roles = {name: _role(axes[0], has_batch) for name, axes in sizes.items()}
    usual = {name: sampled.get(axes[0], _USUAL[roles[name]]) for name, axes in sizes.items()}

    def place(name: str) -> object:
        return roles[name], usual[name], roles[name] == "batch" or sizes[name][0].index

    # Sizes at one place in several inputs are likely equal, whatever their names.
    at_place: dict[object, int] = {}
    for name in sizes:
        at_place[place(name)] = ranges[name].clamp(at_place.get(place(name), usual[name]))
    typical = {name: ranges[name].clamp(at_place[place(name)]) for name in sizes}
    if sampled:
        return typical

    def first(role: _Role, otherwise: int) -> int:
        return next((typical[name] for name in sizes if roles[name] == role), otherwise)

    cached = first("cache", 0)
    for name, axes in sizes.items():
        if cached and (roles[name] == "total" or (len(axes) == 1 and axes[0].is_in_mask)):
            typical[name] = ranges[name].clamp(cached + first("length", 1))
        elif roles[name] == "side":
            typical[name] = _in_strides(typical[name], ranges[name])
    return typical


def _in_strides(side: int, allowed: SizeRange) -> int:
    below = side // _STRIDE * _STRIDE
    return next((each for each in (below, below + _STRIDE) if each and each in allowed), side)


def _role(axis: Axis, has_batch: bool) -> _Role:
    name = axis.declared_name.lower()
    named = next((role for role, words in _WORDS.items() if re.search(words, name)), None)
    if named != "batch" and axis.is_in_cache:
        return "cache"
    if named != "batch" and _is_audio(axis):
        return "audio"
    if named == "side" and len(axis.shape) > 4:
        return "depth"
    return named or _role_by_position(axis, has_batch)


def _is_audio(axis: Axis) -> bool:
    if not axis.dtype.startswith("float") or axis.index != len(axis.shape) - 1:
        return False
    is_named = re.search(_AUDIO, f"{axis.input} {axis.declared_name}".lower())
    return bool(is_named) and (len(axis.shape) < 3 or axis.shape[1:-1] == (1,))


def _role_by_position(axis: Axis, has_batch: bool) -> _Role:
    shape, index, rank = axis.shape, axis.index, len(axis.shape)
    if rank == 3 and re.fullmatch(_RECURRENT_STATE, axis.input) and index == 1:
        return "batch"
    if rank == 2 and axis.has_name and shape[0] == shape[1]:  # A square matrix.
        return "length"
    if index == 0:
        return "batch" if has_batch else "length"
    if not axis.dtype.startswith(("float", "uint8")) or "mask" in axis.input:
        return "length"
    if rank < 4:
        return "row" if index == rank - 1 and set(shape[1:-1]) <= {1} else "length"
    is_channels_last = not isinstance(shape[1], int) and (
        isinstance(shape[-1], int) or axis.dtype == "uint8"
    )
    if index == (rank - 1 if is_channels_last else 1):
        return "channels"
    return "side" if rank == 4 else "depth"
