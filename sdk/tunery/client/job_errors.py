"""The errors that carry a job."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tunery.errors import GATE_FAILED, TuneryError, gate_message

if TYPE_CHECKING:  # The command's help imports this module, and has no time for pydantic.
    from tunery.documents import Job


class _AboutJob(TuneryError):
    def __init__(self, job: "Job", code: str, message: str) -> None:
        super().__init__(code, message)
        self.job = job

    def __reduce__(self) -> tuple[Any, ...]:
        """So that it can be pickled, as a process pool does with errors."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class JobFailedError(_AboutJob):
    """The job failed or was cancelled. `job.error.fault` says whose fault a failure is."""

    def __init__(self, job: "Job") -> None:
        if job.error:
            super().__init__(job, job.error.code, job.error.message)
        else:
            super().__init__(job, "cancelled", "The job was cancelled. Its records are kept.")


class GateError(_AboutJob):
    """The job succeeded, but its artifact does not pass the release gates."""

    def __init__(self, job: "Job", failures: Sequence[str]) -> None:
        super().__init__(job, GATE_FAILED, gate_message(failures))
        self.failures = list(failures)


class WaitTimeoutError(_AboutJob):
    """The job goes on."""

    def __init__(self, job: "Job") -> None:
        super().__init__(job, "wait_timeout", f"Job {job.id} is still {job.state}.")
