"""The `ga` tuner: a genetic algorithm whose genes are knobs, and whose fitness is speed.

Each child is measured and joins the population at once, for a budget holds few generations.
"""

import random

from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.tuning.search import Search
from tunery_compiler.tuning.tuners.tuner import Tuner

_POPULATION = 6
_MUTATION = 0.15  # For each gene.
_RINGS = 4  # A child that has lived before gives way to its neighbours, or theirs.


class GeneticTuner(Tuner):
    def propose(self, search: Search) -> Candidate | None:
        draw = search.random
        if len(fittest := search.fastest(_POPULATION)) < _POPULATION:
            return search.sample()
        child = _crossed(_parent(fittest, draw), _parent(fittest, draw), 0.5, draw)
        child = _crossed(child, search.task.candidates.sample(draw), _MUTATION, draw)
        # Knobs constrain each other, so the child may not exist.
        ring = [Candidate(child.template, child.template.settings.nearest(child.knobs))]
        for _ in range(_RINGS):
            if untried := list(filter(search.is_new, ring)):
                return draw.choice(untried)
            ring = list(dict.fromkeys(other for each in ring for other in each.neighbours()))
        return search.sample()


def _parent(fittest: list[Candidate], draw: random.Random) -> Candidate:
    """The winner of a tournament of two."""
    return fittest[min(draw.choices(range(len(fittest)), k=2))]


def _crossed(first: Candidate, second: Candidate, share: float, draw: random.Random) -> Candidate:
    """Each gene, and the template too, comes from `second` with the chance `share`."""
    template = second.template if draw.random() < share else first.template
    taken = {name: value for name, value in second.knobs.items() if draw.random() < share}
    return Candidate(template, first.knobs | taken)
