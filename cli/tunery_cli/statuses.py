"""The command's exit statuses."""

from tunery.errors import GateError, InputError, JobFailedError, TuneryError

FAILED, BAD_INPUT, GATE_FAILED = 1, 2, 3


def status_of(error: TuneryError) -> int:
    if isinstance(error, JobFailedError) and error.job.error:
        error = error.job.error.as_exception()
    if isinstance(error, GateError):
        return GATE_FAILED
    return BAD_INPUT if isinstance(error, InputError) else FAILED
