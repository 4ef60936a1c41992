"""The `gridsearch` tuner: every candidate, in the order of the templates' spaces."""

from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.tuning.search import Search
from tunery_compiler.tuning.tuners.tuner import Tuner


class GridSearchTuner(Tuner):
    def propose(self, search: Search) -> Candidate | None:
        return next(filter(search.is_new, search.task.candidates), None)
