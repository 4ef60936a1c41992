"""The `ga` tuner: a genetic algorithm whose genes are knobs, and whose fitness is speed.

Each child is measured and joins the population at once, for a budget holds few generations.
"""

import random

from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.tuning.search import Search
from tunery_compiler.tuning.tuners.tuner import Tuner

_POPULATION = 6
_MUTATION = 0.15  # For each gene.
_TEMPLATE = ""  # The gene that names the template.

Genes = dict[str, int | str]


class GeneticTuner(Tuner):
    def propose(self, search: Search) -> Candidate | None:
        untried, draw = search.untried, search.random
        if not untried:
            return None
        timed = sorted((r for r in search.results if r.seconds), key=lambda r: r.seconds or 0)
        if len(timed) < _POPULATION:
            return draw.choice(untried)
        fittest = [_genes(result.candidate) for result in timed[:_POPULATION]]
        child = _crossed(_parent(fittest, draw), _parent(fittest, draw), draw)
        donor = _genes(draw.choice(search.task.candidates))
        child |= {name: value for name, value in donor.items() if draw.random() < _MUTATION}
        # Knobs constrain each other, so the child may not exist, or may have lived before.
        draw.shuffle(untried)
        return max(untried, key=lambda other: len(_genes(other).items() & child.items()))


def _genes(candidate: Candidate) -> Genes:
    return {_TEMPLATE: candidate.template.name, **candidate.knobs}


def _parent(fittest: list[Genes], draw: random.Random) -> Genes:
    """The winner of a tournament of two."""
    return fittest[min(draw.choices(range(len(fittest)), k=2))]


def _crossed(mother: Genes, father: Genes, draw: random.Random) -> Genes:
    return mother | {name: value for name, value in father.items() if draw.random() < 0.5}
