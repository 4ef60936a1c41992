"""The command's exit statuses."""

from tunery.client.job_errors import GateError, JobFailedError
from tunery.errors import InputError, TuneryError

FAILED, BAD_INPUT, GATE_FAILED = 1, 2, 3


def status_of(error: TuneryError) -> int:
    if isinstance(error, JobFailedError) and error.job.error:
        error = error.job.error.as_exception()
    if isinstance(error, GateError):
        return GATE_FAILED
    return BAD_INPUT if isinstance(error, InputError) else FAILED
