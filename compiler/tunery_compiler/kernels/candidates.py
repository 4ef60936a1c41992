"""A workload's candidates: each setting of each of its templates."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tunery.arrays import Array
from tunery_common.records import config_id
from tunery_compiler.kernels.lazy_sequence import LazySequence
from tunery_compiler.kernels.space import MOST_SCANNED, Knobs
from tunery_compiler.kernels.template import Template
from tunery_compiler.target import Target
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.signature import Signature


@dataclass(frozen=True, eq=False)
class Candidate:
    """One way to compute one workload."""

    template: Template[Any]
    knobs: Knobs

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Candidate) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash((self.id, self.template.workload))

    @property
    def _identity(self) -> tuple[str, Workload, Target]:
        return self.id, self.template.workload, self.template.target

    @functools.cached_property
    def id(self) -> str:
        return config_id(self.template.id, self.knobs)

    @functools.cached_property
    def cycles(self) -> float:
        return self.template.estimate(self._all_knobs)

    @property
    def algorithm(self) -> str:
        return self.template.algorithm_of(self._all_knobs)

    @property
    def works_in_place(self) -> bool:
        return self.template.works_in_place(self._all_knobs)

    def features(self) -> dict[str, float]:
        return self.template.features_of(self._all_knobs)

    def neighbours(self) -> list["Candidate"]:
        found = self.template.settings.neighbours(self.knobs)
        return [Candidate(self.template, knobs) for knobs in found]

    def pack(self, weights: Array, position: int = 0) -> Array:
        return np.ravel(self.template.pack_at(position, weights, self._all_knobs))

    def function(self, name: str, signature: Signature) -> Any:
        return self.template.function(name, signature, self._all_knobs)

    @property
    def _all_knobs(self) -> Knobs:
        return self.template.settings.complete(self.knobs)


class Candidates(LazySequence[Candidate]):
    """In the order of the templates, and of their spaces."""

    def __init__(self, templates: Sequence[Template[Any]]) -> None:
        self._templates = {template.id: template for template in templates if template.settings}

    def __len__(self) -> int:
        return sum(len(template.settings) for template in self._templates.values())

    def __iter__(self) -> Iterator[Candidate]:
        return (Candidate(t, knobs) for t in self._templates.values() for knobs in t.settings)

    def __contains__(self, other: object) -> bool:
        return isinstance(other, Candidate) and other == self.find(other.template.id, other.knobs)

    def at(self, position: int) -> Candidate:
        for template in self._templates.values():
            if position < len(template.settings):
                break
            position -= len(template.settings)
        return Candidate(template, template.settings.at(position))

    def find(self, template_id: str, knobs: Knobs) -> Candidate | None:
        template = self._templates.get(template_id)
        return Candidate(template, knobs) if template and knobs in template.settings else None

    @property
    def favourites(self) -> list[Candidate]:
        return [Candidate(t, t.favourite) for t in self._templates.values()]

    @functools.cached_property
    def default(self) -> Candidate:
        usable = (Candidate(t, t.favourite) for t in self._templates.values() if not t.needs_trial)
        return min(usable, key=lambda candidate: candidate.cycles)

    def by_estimate(self) -> Iterator[Candidate]:
        """The default, and then the others. Of too many, its neighbours and the favourites."""
        yield self.default
        few = dict.fromkeys([*self.favourites, *self.default.neighbours()])
        others = self if len(self) <= MOST_SCANNED else few
        usable = (c for c in others if c != self.default and not c.template.needs_trial)
        yield from sorted(usable, key=lambda c: c.cycles)
