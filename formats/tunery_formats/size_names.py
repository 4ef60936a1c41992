"""Which of a model's open sizes are one size.

ONNX Runtime ignores their names, so exporters get away with careless ones. A name ties sizes
together only while nothing speaks against it.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tunery.documents import SizeRange

_PLACEHOLDER = re.compile(
    r"[\W\d_]*(none|null|nan|unk|unknown|undefined|any|dyn|dynamic|var|variable)?\W*", re.IGNORECASE
)


@dataclass(frozen=True)
class Axis:
    """An axis that the model leaves open."""

    input: str
    dtype: str
    shape: tuple[int | str | None, ...]  # The input's, as the model declares it.
    index: int

    @property
    def declared_name(self) -> str:
        return str(self.shape[self.index] or "")

    @property
    def has_name(self) -> bool:
        return not _PLACEHOLDER.fullmatch(self.declared_name)

    @property
    def own_name(self) -> str:
        return f"{self.input}[{self.index}]"

    @property
    def is_in_cache(self) -> bool:
        """Whether it is the length of a decoder's own keys or values."""
        name = self.input.lower()
        is_cache = re.search("past|cache", name) and "encoder" not in name
        return bool(is_cache) and 0 < self.index == len(self.shape) - 2

    @property
    def is_in_mask(self) -> bool:
        return self.input == "attention_mask" and 0 < self.index == len(self.shape) - 1


def named_sizes(
    axes: Sequence[Axis], wanted: Mapping[Axis, SizeRange], sampled: Mapping[Axis, int]
) -> dict[str, list[Axis]]:
    """The axes of each size. One that is tied to no other has a name like `x[2]`."""
    namesakes = defaultdict[str, list[Axis]](list)
    for axis in axes:
        namesakes[axis.declared_name].append(axis)
    own_names, has_cache = {axis.own_name for axis in axes}, any(a.is_in_cache for a in axes)

    def ties(name: str, group: list[Axis]) -> bool:
        ranges = {wanted[axis] for axis in group if axis in wanted}
        if not any(each.is_fixed for each in ranges):
            ranges.discard(SizeRange())  # A plain ? takes the range of its namesake.
        return group[0].has_name and not (
            name in own_names
            or len(ranges) > 1
            or len({sampled.get(axis) for axis in group}) > 1
            or _is_repeated(group)
            # A decoder's new tokens, its cache and its mask have three lengths.
            or (has_cache and len({(axis.is_in_cache, axis.is_in_mask) for axis in group}) > 1)
        )

    real = {name for name, group in namesakes.items() if ties(name, group)}
    sizes = defaultdict[str, list[Axis]](list)
    for axis in axes:
        sizes[axis.declared_name if axis.declared_name in real else axis.own_name].append(axis)
    return sizes


def _is_repeated(group: list[Axis]) -> bool:
    """Within an input, as for an image's sides. A square mask over another input does not count."""
    repeats = [axis for axis in group if axis.shape.count(axis.declared_name) > 1]
    return repeats == group or any(axis.index < len(axis.shape) - 2 for axis in repeats)
