"""The compiler child: the only part of a worker that loads TVM. It has only its job's files."""

import contextlib
import faulthandler
import gc
import resource
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from tunery.constants import SEARCHED_PRECISIONS
from tunery.documents import JobError
from tunery.errors import TuneryError, last_line
from tunery_common.processes import end_with_parent
from tunery_common.records import Lookup
from tunery_formats.confinement import confine
from tunery_worker import messages
from tunery_worker.child_confinement import ConfinementPaths, confinement_for
from tunery_worker.parent import Parent


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    """Imports make many objects and little garbage. Frozen, none is walked again."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()


def _work(assignment: messages.Assignment, paths: ConfinementPaths, worker: Parent) -> list[Lookup]:
    # Imported here, so that even a TVM that fails to load is reported as the job's error.
    with _importing():
        from tunery_compiler.frontend.source import Narrowing, Source
        from tunery_compiler.packing.pack import PackOptions
        from tunery_compiler.packing.report import ReportedJob
        from tunery_compiler.pipeline import compile_model, verify_again
        from tunery_compiler.target import Target
        from tunery_compiler.tuning.job import TuningJob
        from tunery_formats.onnx_files import read_onnx_in_place

    # After the imports, which start no thread, so that Python can still cache their bytecode.
    confine(confinement_for(assignment, paths))
    if assignment.params is None:  # An earlier release, with weaker checks, may have stored it.
        read_onnx_in_place(assignment.model)

    narrowing = Narrowing(
        assignment.precision, assignment.calibration, assignment.max_error, assignment.keep_float32
    )
    source = Source(
        assignment.model,
        assignment.shape_sets,
        assignment.sample_inputs,
        assignment.sample_outputs,
        assignment.pin,
        assignment.params,
        assignment.limits,
        narrowing=narrowing if assignment.precision in SEARCHED_PRECISIONS else None,
    )
    named = assignment.target
    target = Target(named.hardware, assignment.threads, named.setup, assignment.precision)
    own = ReportedJob(assignment.job_id, assignment.job_url) if assignment.job_id else None
    packing = PackOptions(assignment.model_name, assignment.runtime, assignment.memory_cap, own)
    if assignment.verify_only:
        verify_again(source, target, assignment.output, worker.cores, worker, packing)
        return []
    job = TuningJob(
        assignment.tuning,
        worker.cores,
        assignment.spent,
        assignment.force,
        most_s=assignment.limits.budget_s,
        coordinator=worker,
    )
    return compile_model(
        source, target, assignment.output, store=worker, job=job, listener=worker, packing=packing
    )


def _help(assignment: messages.HelpAssignment, paths: ConfinementPaths, worker: Parent) -> None:
    with _importing():
        from tunery_compiler.target import Target
        from tunery_compiler.tuning.driver import help_tune
        from tunery_compiler.tuning.job import TuningJob

    confine(confinement_for(assignment, paths))
    target = Target(assignment.target.hardware, assignment.threads, precision=assignment.precision)
    job = TuningJob(
        assignment.tuning, worker.cores, force=assignment.force, coordinator=worker, is_helper=True
    )
    help_tune(worker.offered(), target, worker, job)


def _failure(error: JobError) -> messages.Failed:
    if error.code.startswith(("compiler_", "plugin_")) and "Permission denied" in error.message:
        hint = "The compiler is confined, and the operator can add to TUNERY_READABLE_PATHS."
        error = error.model_copy(update={"message": f"{error.message.rstrip('.')}. {hint}"})
    return messages.Failed(error=error)


def main() -> None:
    end_with_parent()
    faulthandler.enable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash must not fill the disk with weights.
    with contextlib.suppress(OSError):  # If the machine runs out of memory, the worker must live.
        Path("/proc/self/oom_score_adj").write_text("1000")
    connection = Connection(int(sys.argv[1]))
    paths = ConfinementPaths.model_validate_json(sys.argv[2])
    assignment = messages.receive(connection)
    assert isinstance(assignment, messages.Assignment | messages.HelpAssignment)
    outcome: messages.Message
    try:
        worker = Parent(connection, assignment.lock_dir)
        if isinstance(assignment, messages.HelpAssignment):
            _help(assignment, paths, worker)
            outcome = messages.Finished(lookups=[])
        else:
            outcome = messages.Finished(lookups=_work(assignment, paths, worker))
    except TuneryError as error:
        outcome = _failure(JobError.of(error))
    except Exception as error:
        with contextlib.suppress(OSError):  # The log's disk may be full.
            traceback.print_exc()
        message = f"The compiler failed ({last_line(error)}). The worker's log has the details."
        outcome = _failure(JobError(code="compiler_error", message=message))
    messages.send(connection, outcome)


if __name__ == "__main__":
    main()
