"""Chooses the sizes at which open inputs are verified, among those that the reference accepts."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tunery.arrays import Array
from tunery.documents import InputTensor, OpenSize, open_sizes_of
from tunery_compiler.graph import nodes
from tunery_compiler.graph.conditions import Condition, conditions_of
from tunery_compiler.graph.window_rules import POOLS
from tunery_compiler.workloads import dims

Sizes = dict[str, int]  # By name.
Ladders = Mapping[str, Sequence[int]]  # For each name, the sizes to try, the most wanted first.

_LEAST = (1, 2, 3, 4, 8, 16, 32, 64)
_STRIDES = (1, 2, 8, 32, 64)  # A model may take only their multiples.
_COMMON = (256, 512, 384, 224, 64, 32, 16, 8, 4, 3, 2, 1)
_GROWTHS = (16, 8, 4, 2)
_SHORTEST_LENGTH = 8  # A smaller typical size is a count, such as a batch's.
# In elements. They keep the reference's run to a second or so.
_MOST_IN_ALL, _MOST_IN_ONE = 2**28, 2**22


def with_typical(inputs: Iterable[InputTensor], sizes: Sizes) -> list[InputTensor]:
    def moved(size: int | OpenSize) -> int | OpenSize:
        if isinstance(size, int):
            return size
        return size.model_copy(update={"typical": sizes[size.name]})

    return [spec.model_copy(update={"shape": list(map(moved, spec.shape))}) for spec in inputs]


def sizes_of(inputs: Iterable[InputTensor], arrays: Mapping[str, Array]) -> Sizes:
    pairs = (zip(spec.shape, arrays[spec.name].shape, strict=True) for spec in inputs)
    return {size.name: n for axes in pairs for size, n in axes if isinstance(size, OpenSize)}


def size_at(dim: dims.Dim, sizes: Sizes) -> int:
    """A size that depends on data has its typical value."""
    return dims.evaluate(dim, lambda symbol: sizes.get(symbol.name, symbol.typical))


def _pinned(condition: Condition) -> tuple[str, int] | None:
    """A size that the file leaves open, though only one value fits its weights."""
    excess, symbols = condition.excess, dims.symbols(condition.excess)
    if not condition.is_exact or len(symbols) != 1:
        return None
    for sign in (1, -1):
        if isinstance(value := dims.named(symbols[0]) - sign * excess, int):
            return symbols[0].name, value
    return None


class Activations:
    """The tensors of a graph, which show what a run at some sizes would be like."""

    def __init__(self, graph: ir.Graph) -> None:
        values = [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]
        shapes = (nodes.shape(value) for value in values if nodes.has_shape(value))
        self._shapes = [shape for shape in shapes if not dims.is_fixed(*shape)]
        self._dims = {dim for shape in self._shapes for dim in shape}
        self._symbols = dims.symbols(*self._dims)
        self._slacks = [c.excess for c in conditions_of(graph) if c.node.operator in POOLS]
        self.pinned = dict(filter(None, map(_pinned, conditions_of(graph))))

    def elements(self, sizes: Sizes) -> list[int]:
        """Of each tensor that has open sizes."""
        found = {dim: size_at(dim, sizes) for dim in self._dims}
        return [math.prod(map(found.__getitem__, shape)) for shape in self._shapes]

    def windows_fit(self, sizes: Sizes) -> bool:
        """Where a pool has no window, ONNX Runtime goes on with an empty tensor."""
        return all(size_at(slack, sizes) >= 0 for slack in self._slacks)

    def is_modest(self, sizes: Sizes) -> bool:
        elements = self.elements(self._with_data_sizes(sizes))
        return sum(elements) <= _MOST_IN_ALL and max(elements, default=0) <= _MOST_IN_ONE

    def _with_data_sizes(self, sizes: Sizes) -> Sizes:
        """They may grow as the inputs do, as a waveform does with its sentence."""
        given = (each for each in self._symbols if each.name in sizes)
        growth = max((sizes[each.name] / max(each.typical, 1) for each in given), default=1)
        return {each.name: int(each.typical * growth) for each in self._symbols} | sizes


class _Lengths(NamedTuple):
    new: str
    cached: str
    total: str | None


def _decoder_lengths(inputs: Sequence[InputTensor]) -> _Lengths | None:
    """By the names that Hugging Face's and ONNX Runtime's exporters give a decoder's inputs."""

    def length(pattern: str, axis: int) -> str | None:
        named = (spec.shape for spec in inputs if re.fullmatch(pattern, spec.name))
        size = next((shape[axis] for shape in named if len(shape) > 1), None)
        return size.name if isinstance(size, OpenSize) else None

    new, cached = length("input_ids|inputs_embeds", 1), length("past(?!.*encoder).*", -2)
    return _Lengths(new, cached, length("attention_mask", -1)) if new and cached else None


class SizeSearch:
    """`accepts` asks the reference, and so takes time."""

    def __init__(
        self,
        inputs: Sequence[InputTensor],
        activations: Activations,
        accepts: Callable[[Sizes], bool],
    ) -> None:
        self._open = {size.name: size for size in open_sizes_of(inputs)}
        self._activations, self._asked = activations, accepts
        self._pinned = {name: n for name, n in activations.pinned.items() if name in self._open}
        self._typical = {name: size.typical for name, size in self._open.items()} | self._pinned
        free = {name: n for name, n in self._typical.items() if name not in self._pinned}
        self._lengths = [name for name, n in free.items() if n >= _SHORTEST_LENGTH]
        # Sizes of other names may still have to be equal, as an unnamed text's and its mask's.
        alike: dict[tuple[int, int], dict[str, None]] = defaultdict(dict)
        for spec in inputs:
            for axis, size in enumerate(spec.shape):
                if isinstance(size, OpenSize) and size.name in free:
                    alike[axis, size.typical][size.name] = None
        self._groups = [list(group) for group in alike.values()]
        # A decoder's mask is as long as its cache and its new tokens together.
        self._sums = {
            name: pair
            for pair in itertools.combinations(free, 2)
            for name, n in free.items()
            if name not in pair and n == sum(map(free.__getitem__, pair)) > 2
        }
        self._decoder = _decoder_lengths(inputs)

    def other_typical(self) -> Sizes | None:
        """For a model that does not take the typical sizes."""
        movable = (self._lengths, *self._groups, list(self._open))
        tries = (self._typical | dict.fromkeys(names, n) for n in _COMMON for names in movable)
        first = [self._typical] * bool(self._pinned)
        return self._first_accepted(filter(self._is_affordable, itertools.chain(first, tries)))

    def to_verify(self) -> list[Sizes]:
        """The least, odd ones, a large one, 0 wherever it may be, and a decoder's two calls."""
        least = self._climb({name: list(self._least(name)) for name in self._open})
        few = {name: (least[name] + 2 * n) | 1 for n, name in enumerate(self._open, 1)}
        odd = self._climb({name: list(self._odd(name, n)) for n, name in enumerate(self._open)})
        large = self._climb(self._large())
        empty = [least | dict.fromkeys(group, 0) for group in self._groups]
        wanted = [least, few, odd, large, *empty]
        if lengths := self._decoder:
            prompt = {lengths.new: max(self._typical[lengths.new], 2), lengths.cached: 0}
            step = {lengths.new: 1, lengths.cached: max(odd[lengths.new], odd[lengths.cached])}
            wanted += [self._typical | prompt, self._typical | step]
        found = [self._typical, *filter(None, map(self._accepted, wanted))]
        return [sizes for n, sizes in enumerate(found) if sizes not in found[:n]][1:]

    def _accepted(self, wanted: Sizes) -> Sizes | None:
        wanted = wanted | self._pinned
        if (lengths := self._decoder) and lengths.total:  # Others may run, but make no sense.
            wanted[lengths.total] = wanted[lengths.new] + wanted[lengths.cached]
        sums = {name: wanted[one] + wanted[other] for name, (one, other) in self._sums.items()}
        for sizes in (wanted, wanted | sums):
            is_in_range = all(self._open[name].allows(n) for name, n in sizes.items())
            if is_in_range and self._activations.windows_fit(sizes) and self._asked(sizes):
                return sizes
        return None

    def _first_accepted(self, tries: Iterable[Sizes]) -> Sizes | None:
        return next(filter(None, map(self._accepted, tries)), None)

    def _is_affordable(self, sizes: Sizes) -> bool:
        own, usual = (sum(self._activations.elements(each)) for each in (sizes, self._typical))
        return own <= max(8 * usual, _MOST_IN_ALL)

    def _climb(self, ladders: Ladders) -> Sizes:
        """All take their first steps or, failing that, each group its first that is accepted."""
        sizes = self._typical
        ladders = {name: list(filter(self._open[name].allows, ladders[name])) for name in ladders}
        if found := self._accepted(sizes | {name: n[0] for name, n in ladders.items() if n}):
            return found
        waiting = [group for group in self._groups if group[0] in ladders]
        while waiting:
            group = waiting.pop(0)
            steps = (sizes | dict.fromkeys(group, n) for n in dict.fromkeys(ladders[group[0]]))
            if found := self._first_accepted(steps):
                sizes = found
            elif group[1:]:
                waiting += [[name] for name in group]
        return sizes

    def _least(self, name: str) -> Iterator[int]:
        size = self._open[name]
        steps = (max(n, size.min) for n in (*_LEAST, size.min + -size.min % _LEAST[-2]))
        return (n for n in steps if 0 < n < size.typical)

    def _odd(self, name: str, position: int) -> Iterator[int]:
        """Odd multiples of each stride. They differ between names, so that swapped sizes show."""
        size = self._open[name]
        near = max(size.typical * 5 // 8, size.min, 2)
        odd = (stride * ((-(-near // stride) | 1) + 2 * position) for stride in _STRIDES)
        steps = (*odd, size.typical // 2, size.typical * 2, size.typical - 1)
        most = max(2 * size.typical, near + 2 * position + 1)
        return (n for n in steps if 0 < n <= most and n != size.typical)

    def _large(self) -> Ladders:
        """The lengths grow as far as is modest, and by a quarter or so in any case."""
        usual = {name: self._typical[name] for name in self._lengths or self._open}

        def grown(name: str, growth: int) -> int:
            wanted = growth * max(usual[name], 1)
            return min(wanted, self._open[name].max or wanted)

        def slightly_grown(size: int) -> int:
            stride = 32 if size >= 32 else 1
            return size + stride * (size // (4 * stride) or 1)

        growths = [
            growth
            for growth in _GROWTHS
            if self._activations.is_modest(self._typical | {n: grown(n, growth) for n in usual})
        ]
        return {
            name: [*(grown(name, growth) for growth in growths), slightly_grown(size)]
            for name, size in usual.items()
        }
