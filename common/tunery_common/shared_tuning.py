"""What the workers that tune for one job know of each other."""

from typing import Any

from pydantic import BaseModel


class Tally(BaseModel, frozen=True):
    """A job's trials of one workload, by all its attempts and helpers."""

    trials: int = 0
    without_gain: int = 0  # The last so many.

    def after(self, is_gain: bool) -> "Tally":
        return Tally(trials=self.trials + 1, without_gain=0 if is_gain else self.without_gain + 1)


class OfferedWorkload(BaseModel):
    """All that a helper learns of the model."""

    key: str
    workload: dict[str, Any]
    calls: int
