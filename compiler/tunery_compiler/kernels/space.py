"""The settings of a template's knobs, which a tuner searches."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from random import Random

from tunery_compiler.kernels.lazy_sequence import LazySequence

Knobs = dict[str, int]

MOST_SCANNED = 4096  # A larger space is never gone through, but sampled and walked.
_STARTS = 256


class Space(LazySequence[Knobs]):
    """Beside these, it has `len`, indexing, `in` and `sample`."""

    @abstractmethod
    def nearest(self, knobs: Knobs) -> Knobs:
        """The setting that is most like `knobs`, which may lack some or have others."""

    @abstractmethod
    def neighbours(self, knobs: Knobs) -> list[Knobs]:
        """The settings one step away from one of its own."""

    def complete(self, knobs: Knobs) -> Knobs:
        """With those that a setting leaves out because they are at their defaults."""
        return knobs

    def default(self, estimate: Callable[[Knobs], float]) -> Knobs:
        """The setting with the least estimate. In a large space, the least that a descent finds."""

        def cost(knobs: Knobs) -> float:
            return estimate(self.complete(knobs))

        if len(self) <= MOST_SCANNED:
            return min(self, key=cost)
        random = Random(0)  # So that every build chooses the same.
        best = min((self.sample(random) for _ in range(_STARTS)), key=cost)
        while (better := min([best, *self.neighbours(best)], key=cost)) != best:
            best = better
        return best


class ListedSpace(Space):
    """A few settings, given one by one."""

    def __init__(self, settings: Iterable[Knobs]) -> None:
        self._settings = list(settings)
        self._members = {frozenset(knobs.items()) for knobs in self._settings}

    def __len__(self) -> int:
        return len(self._settings)

    def __contains__(self, knobs: object) -> bool:
        return isinstance(knobs, dict) and frozenset(knobs.items()) in self._members

    def at(self, position: int) -> Knobs:
        return self._settings[position]

    def nearest(self, knobs: Knobs) -> Knobs:
        return min(self._settings, key=lambda other: _differences(knobs, other))

    def neighbours(self, knobs: Knobs) -> list[Knobs]:
        return [other for other in self._settings if _differences(knobs, other) == 1]


@dataclass(frozen=True)
class Knob:
    """Its `values` may be a function of the earlier knobs that it names in `given`."""

    name: str
    values: Sequence[int] | Callable[[Knobs], Iterable[int]]
    given: Sequence[str] = ()
    # Settings leave it out at this value. So the records from before it was added stay valid.
    default: int | None = None


class Grid(Space):
    """Every combination of some knobs' values, with the last knob changing fastest."""

    def __init__(self, *knobs: Knob) -> None:
        self.knobs = knobs
        self._defaults = {knob.name: knob.default for knob in knobs if knob.default is not None}
        # Settings that agree in these go on alike, so they are counted once.
        self._deciding = [
            [k.name for k in knobs[:depth] if any(k.name in later.given for later in knobs[depth:])]
            for depth in range(len(knobs))
        ]
        self._counts: dict[tuple[int, ...], dict[int, int]] = {}

    def __len__(self) -> int:
        return self._count({})

    def __iter__(self) -> Iterator[Knobs]:
        return map(self._without_defaults, self._continuations({}))

    def __contains__(self, knobs: object) -> bool:
        return isinstance(knobs, dict) and bool(self) and self.nearest(knobs) == knobs

    def at(self, position: int) -> Knobs:
        chosen: Knobs = {}
        for knob in self.knobs:
            for value, count in self._choices(chosen).items():
                if position < count:
                    chosen[knob.name] = value
                    break
                position -= count
        return self._without_defaults(chosen)

    def nearest(self, knobs: Knobs) -> Knobs:
        wanted, chosen = self.complete(knobs), Knobs()
        for knob in self.knobs:
            goal = wanted.get(knob.name, 0)
            _, chosen[knob.name] = min((abs(each - goal), each) for each in self._choices(chosen))
        return self._without_defaults(chosen)

    def neighbours(self, knobs: Knobs) -> list[Knobs]:
        """One knob takes its next larger or smaller value. Later ones follow if they must."""
        whole, chosen, found = self.complete(knobs), Knobs(), []
        for knob in self.knobs:
            values = sorted(self._choices(chosen))
            place = values.index(whole[knob.name])
            for value in values[:place][-1:] + values[place + 1 :][:1]:
                found.append(self.nearest(whole | {knob.name: value}))
            chosen[knob.name] = whole[knob.name]
        return found

    def complete(self, knobs: Knobs) -> Knobs:
        return self._defaults | knobs

    def _without_defaults(self, knobs: Knobs) -> Knobs:
        return {name: value for name, value in knobs.items() if value != self._defaults.get(name)}

    def _choices(self, chosen: Knobs) -> dict[int, int]:
        """The next knob's values, each with the number of settings that it leads to, if any."""
        depth = len(chosen)
        key = depth, *(chosen[name] for name in self._deciding[depth])
        if key not in self._counts:
            knob = self.knobs[depth]
            given = {name: chosen[name] for name in knob.given}
            values = knob.values(given) if callable(knob.values) else knob.values
            counts = {value: self._count(chosen | {knob.name: value}) for value in values}
            self._counts[key] = {value: count for value, count in counts.items() if count}
        return self._counts[key]

    def _count(self, chosen: Knobs) -> int:
        return 1 if len(chosen) == len(self.knobs) else sum(self._choices(chosen).values())

    def _continuations(self, chosen: Knobs) -> Iterator[Knobs]:
        if len(chosen) == len(self.knobs):
            yield chosen
            return
        for value in self._choices(chosen):
            yield from self._continuations(chosen | {self.knobs[len(chosen)].name: value})


def _differences(first: Knobs, second: Knobs) -> int:
    return sum(first.get(name) != second.get(name) for name in first | second)
