"""A pinned job takes its records from one file, and must not quietly build something else."""

from collections.abc import Sequence
from pathlib import Path

from tunery.errors import InputError
from tunery_common.record_files import read_entries
from tunery_common.records import Record, is_plan, pick_best
from tunery_compiler.tuning.records.local_stores import MemoryStore
from tunery_compiler.tuning.tasks import Task


def pinned_store(path: Path, tasks: Sequence[Task]) -> MemoryStore:
    store = MemoryStore(entry.settled([]) for entry in read_entries(path, "the pin"))
    records, keys = store.records, {task.key for task in tasks}
    for task in tasks:
        _check_task(task, [r for r in records if r.workload == task.subject.workload])
    if strays := [
        record for record in records if record.key not in keys and not is_plan(record.key)
    ]:
        raise _refusal(
            f"{len(strays)} of them are for workloads that this job lacks, such as a "
            f"{strays[0].operator}. Use the model and shapes that they were written for"
        )
    return store


def _check_task(task: Task, records: list[Record]) -> None:
    ours = task.subject
    for record in records:
        theirs, wanted = record.target | record.versions, ours.target | ours.versions
        if differing := [name for name in wanted if theirs.get(name) != wanted[name]]:
            name = differing[0]
            raise _refusal(
                f"their {name!r} is {theirs.get(name)}, and this job's is {wanted[name]}"
            )
    if (best := pick_best(records)) and not task.candidate_of(best):
        raise _refusal(f"this worker has no kernel {best.config_id}")


def _refusal(cause: str) -> InputError:
    return InputError("invalid_pin", f"The job cannot be pinned to these records: {cause}.")
