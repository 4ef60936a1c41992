"""What an artifact must show before it is released. A missing figure fails its gate."""

from pydantic import Field

from tunery.documents.base import Request
from tunery.documents.results import Speed, Verification


class JobGates(Request):
    max_latency_ms: float | None = Field(default=None, gt=0)
    min_speedup: float | None = Field(default=None, gt=0, description="Over ONNX Runtime.")
    require_verified: bool = False

    def __bool__(self) -> bool:
        return bool(self.max_latency_ms or self.min_speedup or self.require_verified)

    def failures(
        self, latency_ms: float | None, speed: Speed, verification: Verification
    ) -> list[str]:
        failures = self.of_speed(latency_ms, speed)
        if self.require_verified and verification.compared_nothing:
            failures.append(f"the artifact has not been verified: {verification.gaps}")
        elif self.require_verified and verification.status != "passed":
            failures.append("the artifact has not been verified on its target")
        return failures

    def of_speed(self, latency_ms: float | None, speed: Speed) -> list[str]:
        """The failures of the gates that are about speed."""
        failures, at = [], f" (timed at {shapes})" if (shapes := speed.timed_at()) else ""
        if (most := self.max_latency_ms) is not None:
            if latency_ms is None:
                failures.append("the latency is unknown, since the artifact has not been run")
            elif latency_ms > most:
                failures.append(
                    f"the latency is {latency_ms:g} ms, and may be {most:g} ms at most{at}"
                )
        if (least := self.min_speedup) is not None:
            if (speedup := speed.speedup) is None:
                reason = speed.not_compared or "the artifact was not timed beside it"
                failures.append(f"the speed-up over ONNX Runtime is unknown, since {reason}")
            elif speedup < least:
                failures.append(
                    f"the speed-up over ONNX Runtime is {speedup:g}x, and must be {least:g}x{at}"
                )
        return failures
