"""What the store knows about other workloads, for a cost model to start from."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence

from tunery.errors import last_line
from tunery.records import Record
from tunery_compiler.kernels.workloads import parse_workload
from tunery_compiler.target import Target
from tunery_compiler.tuning.history import RecordStore
from tunery_compiler.tuning.search import Result
from tunery_compiler.tuning.tasks import Task

# Reading them must not take the place of trials.
_FEWEST_RECORDS, _RECORDS_PER_BUDGET_S = 2000, 250
_LEAST_S, _SHARE_OF_BUDGET = 1.0, 0.1


def experience(tasks: Sequence[Task], store: RecordStore, budget_s: float) -> Iterator[Result]:
    """The timed results of these tasks' templates on their target. Nothing is read until asked."""
    end, target = time.monotonic() + max(_LEAST_S, _SHARE_OF_BUDGET * budget_s), tasks[0].target
    templates = sorted({template.id for task in tasks for template in task.templates})
    limit = _FEWEST_RECORDS + int(_RECORDS_PER_BUDGET_S * budget_s)
    records = sorted(store.related(target.identity, templates, limit), key=lambda r: r.key)
    for _, group in itertools.groupby(records, lambda record: record.key):
        if time.monotonic() > end:
            return
        yield from _results(list(group), target)


def _results(records: list[Record], target: Target) -> list[Result]:
    try:
        task = Task(parse_workload(records[0].workload), target, calls=1)
        if task.subject.versions != records[0].versions or not task.default.cycles > 0:
            return []
        return [Result(c, record.seconds) for record in records if (c := task.listed(record))]
    except (ValueError, ArithmeticError, LookupError) as error:  # An import may hold anything.
        logging.getLogger(__name__).warning(
            "%s is no workload: %s", records[0].key, last_line(error)
        )
        return []
