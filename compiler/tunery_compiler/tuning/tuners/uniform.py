"""The `random` tuner: any untried candidate, each as likely as the others."""

from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.tuning.search import Search
from tunery_compiler.tuning.tuners.tuner import Tuner


class RandomTuner(Tuner):
    def propose(self, search: Search) -> Candidate | None:
        untried = search.untried
        return search.random.choice(untried) if untried else None
