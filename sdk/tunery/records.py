"""Tuning records, and the rules about them that the compiler and the service must share."""

import json
from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from tunery.digests import json_digest
from tunery.types import TuningOptions

TrialStatus = Literal["ok", "wrong", "crashed", "timeout", "error"]
PLAN = "plan"


def config_id(template: str, knobs: dict[str, int]) -> str:
    return f"{template}:{json.dumps(knobs, sort_keys=True, separators=(',', ':'))}"


def is_plan(key: str) -> bool:
    return key.startswith(f"{PLAN}-")


class Swap(BaseModel):
    """In one model, the workload of `key` is faster with `use` than with its best record."""

    key: str
    instead_of: str
    use: str


class Record(BaseModel):
    """One trial: a template and its knobs, measured on one workload. Or a model's plan."""

    format: Literal[1] = 1
    key: str
    workload: dict[str, Any]
    target: dict[str, Any]
    versions: dict[str, str]
    template: str
    knobs: dict[str, int]
    swaps: list[Swap] = Field(default=[], exclude_if=lambda swaps: not swaps)
    status: TrialStatus
    seconds: float | None = None
    error: str | None = None
    tuner: str
    device: str

    @property
    def config_id(self) -> str:
        if self.template == PLAN:
            return f"{PLAN}:{json_digest([swap.model_dump() for swap in self.swaps])}"
        return config_id(self.template, self.knobs)


def pick_best(records: Iterable[Record]) -> Record | None:
    """The fastest correct record of one workload, whatever their order."""
    correct = (record for record in records if record.status == "ok")
    return min(correct, key=lambda record: (record.seconds, record.config_id), default=None)


class Effort(BaseModel, frozen=True):
    """How much tuning a job asked for. `trials` of None is no limit."""

    budget_s: float
    trials: int | None

    @classmethod
    def of(cls, options: TuningOptions) -> Self:
        return cls(budget_s=options.budget_s, trials=options.trials)

    @property
    def is_zero(self) -> bool:
        return self.budget_s == 0 or self.trials == 0

    def covers(self, other: "Effort") -> bool:
        enough_trials = self.trials is None or (
            other.trials is not None and self.trials >= other.trials
        )
        return enough_trials and self.budget_s >= other.budget_s


def needs_trials(settled_at: Iterable[Effort], effort: Effort, force: bool) -> bool:
    if effort.is_zero:
        return False
    return force or not any(settled.covers(effort) for settled in settled_at)


class History(BaseModel):
    """What is stored about one workload on one target."""

    records: list[Record] = []
    settled_at: list[Effort] = []

    @property
    def is_reusable(self) -> bool:
        """Whether an earlier job has decided this workload, even if for the default."""
        return bool(self.settled_at) or pick_best(self.records) is not None
