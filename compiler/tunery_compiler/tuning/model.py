"""A model that is ready to be tuned and built."""

from dataclasses import dataclass

from tunery.documents import Accuracy
from tunery_common.records import Entry
from tunery_compiler.building.origin import Origin
from tunery_compiler.building.program import ModelProgram, Selection
from tunery_compiler.frontend.source import Source
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.verification.reference import Case


@dataclass(frozen=True, repr=False)
class ImportedModel:
    program: ModelProgram
    tasks: list[Task]
    plan_subject: Entry
    cases: list[Case]  # One for each set of shapes.
    source: Source  # With the typical sizes that the reference has accepted.
    accuracy: Accuracy | None = None  # After a search for precisions.
    original: Source | None = None  # The user's, if that has narrowed it.
    origin: Origin | None = None  # Read with the model, since a build may come much later.

    @property
    def defaults(self) -> Selection:
        return {task.workload: task.default for task in self.tasks}
