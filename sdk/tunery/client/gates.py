"""Gates that a client can also check for itself."""

from tunery.client.job_errors import GateError
from tunery.documents import Job, JobGates


class Gates(JobGates):
    def check(self, job: Job) -> None:
        """Raise `GateError` unless the job passes all of them."""
        if failures := self.failures(job.latency_ms, job.speed, job.verification):
            raise GateError(job, failures)
