"""What a job asks of tuning."""

import math
from dataclasses import dataclass, field

from tunery.documents import TuningOptions, TuningSummary
from tunery_common.cores import Cores
from tunery_common.records import Effort
from tunery_compiler.tuning.coordinator import Coordinator
from tunery_compiler.tuning.tasks import Task


@dataclass(frozen=True)
class TuningJob:
    options: TuningOptions
    cores: Cores
    spent: TuningSummary = field(default_factory=TuningSummary)  # By the job's earlier attempts.
    force: bool = False
    used_s: float = 0.0  # Of the budget, by a search for precisions.
    most_s: float = math.inf  # The operator's limit, for a job with no budget.
    coordinator: Coordinator | None = None
    is_helper: bool = False  # Then the job's own worker decides when little is left.

    @property
    def limit_s(self) -> float:
        most_s = self.most_s if self.options.is_automatic else math.inf
        return max(min(self.options.limit_s, most_s) - self.used_s, 0)


def effort_for(task: Task, options: TuningOptions) -> Effort | None:
    return Effort.asked(options, task.workload.operator, (t.id for t in task.templates))
