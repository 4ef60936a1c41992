"""The `random` tuner: any untried candidate, each as likely as the others."""

from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.tuning.search import Search
from tunery_compiler.tuning.tuners.tuner import Tuner


class RandomTuner(Tuner):
    def propose(self, search: Search) -> Candidate | None:
        return search.sample()
