"""What the store knows about other workloads, for a cost model to start from."""

import itertools
import logging
import time
from collections.abc import Iterator, Sequence

from tunery.errors import last_line
from tunery_common.keys import json_digest
from tunery_common.records import Record
from tunery_compiler.kernels.candidates import Candidates
from tunery_compiler.kernels.catalogue import default_cycles, templates_for
from tunery_compiler.tuning.records.store import RecordStore
from tunery_compiler.tuning.search import Measurement
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import parse_workload

# Reading them must not take the place of trials.
_FEWEST_RECORDS, _RECORDS_PER_BUDGET_S = 2000, 250
_LEAST_S, _SHARE_OF_BUDGET = 2.0, 0.1


def past_measurements(
    tasks: Sequence[Task], store: RecordStore, budget_s: float
) -> Iterator[Measurement]:
    """The timed results of these tasks' templates on their target. Nothing is read until asked."""
    end = time.monotonic() + max(_LEAST_S, _SHARE_OF_BUDGET * budget_s)
    templates = sorted({template.id for task in tasks for template in task.templates})
    limit = _FEWEST_RECORDS + int(_RECORDS_PER_BUDGET_S * budget_s)
    # Those of narrow products name the target's extensions too.
    targets = {json_digest(task.subject.target): task.subject.target for task in tasks}.values()
    records = [record for each in targets for record in store.related(each, templates, limit)]
    records.sort(key=lambda record: record.key)
    for _, group in itertools.groupby(records, lambda record: record.key):
        if time.monotonic() > end:
            return
        yield from _results(list(group), tasks[0])


def _results(records: list[Record], like: Task) -> list[Measurement]:
    try:
        workload = parse_workload(records[0].workload)
        if records[0].versions != like.subject.versions:
            return []
        if not default_cycles(workload, like.target) > 0:
            raise ValueError("it has no work")
        candidates = Candidates(templates_for(workload, like.target))
        found = ((candidates.find(r.template_id, r.knobs), r.seconds) for r in records)
        return [Measurement(candidate, seconds) for candidate, seconds in found if candidate]
    except (ValueError, ArithmeticError, LookupError) as error:  # An import may hold anything.
        logging.getLogger(__name__).warning(
            "%s is no workload: %s", records[0].key, last_line(error)
        )
        return []
