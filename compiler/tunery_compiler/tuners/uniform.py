"""The `random` tuner: any untried candidate, each as likely as the others."""

from tunery_compiler.kernels.catalogue import Candidate
from tunery_compiler.tuners.tuner import Tuner
from tunery_compiler.tuning.search import Search


class RandomTuner(Tuner):
    def propose(self, search: Search) -> Candidate | None:
        untried = search.untried
        return search.random.choice(untried) if untried else None
