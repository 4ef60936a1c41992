"""Finds the set of shapes that takes a call's inputs, or says why none does."""

from collections.abc import Mapping, Sequence

import numpy as np

from tunery.arrays import Array
from tunery.documents import InputTensor
from tunery.errors import InputError

_MOST_LISTED = 6


class ShapeSet:
    def __init__(self, specs: Sequence[InputTensor]) -> None:
        self.specs, self.is_open = specs, any(spec.is_open for spec in specs)
        self._inputs = [(spec, np.dtype(spec.dtype), tuple(spec.shape)) for spec in specs]

    def misfit(self, arrays: Mapping[str, Array]) -> str | None:
        """Why it does not take them. Only an optional input may be missing."""
        seen: dict[str, tuple[int, str, int]] = {}
        for spec, dtype, sizes in self._inputs:
            name = spec.name
            if spec.optional and name not in arrays:
                continue
            array = arrays[name]
            if array.dtype != dtype or array.ndim != len(sizes):
                return _of_another_kind(spec, array)
            for axis, given in enumerate(array.shape):
                if isinstance(size := sizes[axis], int):
                    if size != given:
                        return _of_another_kind(spec, array)
                    continue
                if not size.allows(given):
                    return (
                        f"Input {name!r} has size {given} on axis {axis}, "
                        f"but {size.name!r} must be {size.range_in_words}."
                    )
                earlier, other, other_axis = seen.setdefault(size.name, (given, name, axis))
                if earlier != given:
                    return (
                        f"The inputs disagree on {size.name!r}: it is {earlier} on axis "
                        f"{other_axis} of {other!r}, but {given} on axis {axis} of {name!r}."
                    )
        return None


class ShapeSets:
    def __init__(self, sets: Sequence[Sequence[InputTensor]]) -> None:
        self._sets = sorted(enumerate(map(ShapeSet, sets)), key=lambda pair: pair[1].is_open)

    def position_for(self, arrays: Mapping[str, Array]) -> int:
        """That of the fixed set that takes them, or else of the first open one that does."""
        for position, shapes in self._sets:
            if (problem := shapes.misfit(arrays)) is None:
                return position
        if self._sets[1:]:
            choices = "; or ".join(
                ", ".join(f"{spec.name!r} as {spec.describe()}" for spec in shapes.specs)
                for _, shapes in self._sets
            )
            nearest = f" {problem}" if shapes.is_open else ""
            problem = f"The model takes {choices}. It got {listed(arrays)}.{nearest}"
        raise InputError("invalid_inputs", str(problem))


def listed(arrays: Mapping[str, Array]) -> str:
    """A decoder has too many inputs to list them all."""
    kinds = [f"{name!r} as {_kind(array)}" for name, array in arrays.items()]
    more = len(kinds) - _MOST_LISTED
    return ", ".join(kinds[:_MOST_LISTED]) + f" and {more} more" * (more > 0)


def _kind(array: Array) -> str:
    return f"{array.dtype.name}{list(array.shape)}"


def _of_another_kind(spec: InputTensor, array: Array) -> str:
    return f"Input {spec.name!r} must be {spec.describe()}, but it is {_kind(array)}."
