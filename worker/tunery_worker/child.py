"""The compiler child: the only part of a worker that loads TVM. It has no access to storage."""

import faulthandler
import sys
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection

from tunery.errors import TuneryError, last_line
from tunery.processes import end_with_parent
from tunery.records import History, Record
from tunery.types import JobError, TuningSummary, Verification
from tunery_worker import messages


class _Worker:
    """The parent process, as the compiler sees it: a record store and a listener."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def history(self, keys: Sequence[str]) -> dict[str, History]:
        messages.send(self._connection, messages.HistoryWanted(keys=list(keys)))
        reply = messages.receive(self._connection)
        assert isinstance(reply, messages.Histories)
        return reply.by_key

    def add(self, record: Record) -> None:
        messages.send(self._connection, messages.Measured(record=record))

    def stage(self, name: str) -> None:
        messages.send(self._connection, messages.Progress(stage=name))

    def tuning(self, summary: TuningSummary) -> None:
        messages.send(self._connection, messages.Progress(tuning=summary))

    def verification(self, result: Verification) -> None:
        messages.send(self._connection, messages.Progress(verification=result))


def _work(assignment: messages.Assignment, worker: _Worker) -> dict[str, str | None]:
    # Imported here, so that even a TVM that fails to load is reported as the job's error.
    from tunery_compiler.pipeline import compile_model, verify_again
    from tunery_compiler.source import Source
    from tunery_compiler.target import Target

    source = Source(
        assignment.model, assignment.inputs, assignment.sample_inputs, assignment.sample_outputs
    )
    if assignment.verify_only:
        verify_again(source, assignment.output, worker)
        return {}
    applied = compile_model(
        source,
        Target(assignment.hardware, assignment.threads),
        assignment.output,
        store=worker,
        options=assignment.tuning,
        spent=assignment.spent,
        force=assignment.force,
        listener=worker,
    )
    return {key: record.config_id if record else None for key, record in applied.items()}


def main() -> None:
    end_with_parent()
    faulthandler.enable()
    connection = Connection(int(sys.argv[1]))
    assignment = messages.receive(connection)
    assert isinstance(assignment, messages.Assignment)
    outcome: messages.Message
    try:
        outcome = messages.Finished(applied=_work(assignment, _Worker(connection)))
    except TuneryError as error:
        outcome = messages.Failed(error=JobError.of(error))
    except Exception as error:
        traceback.print_exc()
        message = f"The compiler failed ({last_line(error)}). The worker's log has the details."
        outcome = messages.Failed(error=JobError(code="compiler_error", message=message))
    messages.send(connection, outcome)


if __name__ == "__main__":
    main()
