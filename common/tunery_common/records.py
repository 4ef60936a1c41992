"""Tuning records, and the rules about them that the compiler and the service must share."""

import json
import math
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tunery.documents import TuningOptions
from tunery_common.keys import json_digest

TrialStatus = Literal["ok", "wrong", "crashed", "timeout", "error"]
FORMAT = 1
PLAN = "plan"
TEMPLATE_NAME = r"^[A-Za-z][A-Za-z0-9_.-]{0,63}$"

Knob = Annotated[int, Field(strict=True, gt=-(2**31), lt=2**31)]
StoredKnobs = Annotated[dict[Annotated[str, Field(max_length=64)], Knob], Field(max_length=256)]
Seconds = Annotated[float, Field(strict=True, gt=0)]

# A fault of the kernel outweighs a success. A timeout or an error may be the machine's.
_WEIGHTS = {"timeout": 0, "error": 0, "ok": 1, "crashed": 2, "wrong": 2}
_BUDGET_S_PER_PATIENCE, _LEAST_PATIENCE = 4, 8
_AUTOMATIC_EFFORT = TuningOptions(budget_s=30)  # It is stored, so a change would tune all again.


class _Data(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


def template_id(name: str, version: int) -> str:
    return f"{name}@{version}"


def config_id(template: str, knobs: dict[str, int]) -> str:
    """`template` is a `template_id`."""
    return f"{template}:{json.dumps(knobs, sort_keys=True, separators=(',', ':'))}"


def workload_key(workload: dict[str, Any], target: dict[str, Any], versions: dict[str, str]) -> str:
    return json_digest(_plain_numbers([workload, target, versions]))


def workload_digest(workload: dict[str, Any]) -> str:
    """The same on all hardware."""
    return json_digest(_plain_numbers(workload))


def _plain_numbers(value: Any) -> Any:
    """Tools such as jq rewrite 1.0 as 1, which must not change a key."""
    if isinstance(value, dict):
        return {name: _plain_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_plain_numbers(item) for item in value]
    if isinstance(value, int | float) and not isinstance(value, bool):
        return float(value) + 0.0  # Which also makes 0.0 of -0.0.
    return value


def is_plan(key: str) -> bool:
    return key.startswith(f"{PLAN}-")


def patience(options: TuningOptions) -> int:
    """The trials without a gain after which a workload is left alone."""
    by_budget = math.ceil(options.fixed_budget_s / _BUDGET_S_PER_PATIENCE)
    return options.early_stopping or max(_LEAST_PATIENCE, by_budget)


class Effort(_Data):
    """How much tuning a job asked for, and with which templates. `trials` of None is no limit."""

    budget_s: float
    trials: int | None
    early_stopping: int
    templates: tuple[str, ...]

    @classmethod
    def asked(cls, options: TuningOptions, operator: str, templates: Iterable[str]) -> Self | None:
        """What `options` ask for one workload. None if that is no trials."""
        if options.budget_s == 0 or options.trials == 0:
            return None
        if options.ops is not None and operator not in options.ops:
            return None
        options = _AUTOMATIC_EFFORT if options.is_automatic else options
        return cls(
            budget_s=options.fixed_budget_s,
            trials=options.trials,
            early_stopping=patience(options),
            templates=tuple(sorted(templates)),
        )

    def covers(self, other: "Effort") -> bool:
        enough_trials = self.trials is None or (
            other.trials is not None and self.trials >= other.trials
        )
        return (
            enough_trials
            and self.budget_s >= other.budget_s
            and self.early_stopping >= other.early_stopping
            and set(self.templates) >= set(other.templates)
        )


def needs_trials(settled_at: Iterable[Effort], effort: Effort | None, force: bool) -> bool:
    if effort is None:
        return False
    return force or not any(settled.covers(effort) for settled in settled_at)


class Entry(_Data):
    """A line of a records file: one workload on one target, and efforts that have settled it."""

    format: Literal[1] = 1
    key: str
    workload: dict[str, Any]
    target: dict[str, Any]
    versions: dict[str, str]
    settled_at: list[Effort] = Field(default=[], exclude_if=lambda efforts: not efforts)

    @property
    def operator(self) -> str:
        return PLAN if is_plan(self.key) else self.workload["operator"]

    @property
    def subject(self) -> "Entry":
        """What the line is about, without what it says."""
        return Entry(
            key=self.key, workload=self.workload, target=self.target, versions=self.versions
        )

    def settled(self, efforts: Iterable[Effort]) -> Self:
        return self.model_copy(update={"settled_at": list(efforts)})


class Swap(_Data):
    """In one model, the workload of `key` is faster with `use` than with its best record."""

    key: str
    instead_of: str
    use: str


class Record(Entry):
    """One trial: a template and its knobs, measured on one workload. Or a model's plan."""

    template: str = Field(pattern=TEMPLATE_NAME)
    template_version: Knob
    knobs: StoredKnobs
    swaps: list[Swap] = Field(default=[], exclude_if=lambda swaps: not swaps)
    status: TrialStatus
    seconds: Seconds | None = None
    timeout: Seconds | None = Field(default=None, exclude_if=lambda seconds: seconds is None)
    error: str | None = None
    tuner: str
    device: str

    @model_validator(mode="after")
    def _is_timed_if_ok(self) -> Self:
        if (self.status == "ok") != (self.seconds is not None):
            raise ValueError('a record has "seconds" if, and only if, its "status" is "ok"')
        return self

    @property
    def template_id(self) -> str:
        return template_id(self.template, self.template_version)

    @property
    def config_id(self) -> str:
        if self.template == PLAN:
            return f"{PLAN}:{json_digest([swap.model_dump() for swap in self.swaps])}"
        return config_id(self.template_id, self.knobs)

    def supersedes(self, other: "Record") -> bool:
        """Whether to keep this one of two records of a configuration."""

        def weight(record: Record) -> tuple[int, float]:
            lasting = record.timeout or math.inf  # Only a timeout is ever tried again.
            return _WEIGHTS[record.status], -record.seconds if record.seconds else lasting

        return weight(self) > weight(other)


def strongest(records: Iterable[Record]) -> list[Record]:
    """Of one workload's records, the one to keep of each configuration."""
    kept: dict[str, Record] = {}
    for record in records:
        if record.supersedes(kept.setdefault(record.config_id, record)):
            kept[record.config_id] = record
    return list(kept.values())


def fastest_first(records: Iterable[Record]) -> list[Record]:
    """The correct records of one workload, in an order that does not depend on the given one."""
    correct = (record for record in records if record.status == "ok")
    return sorted(correct, key=lambda record: (record.seconds, record.config_id))


def pick_best(records: Iterable[Record]) -> Record | None:
    return next(iter(fastest_first(records)), None)


class History(BaseModel):
    """What is stored about one workload on one target."""

    records: list[Record] = []
    settled_at: list[Effort] = []


class Lookup(BaseModel):
    """What a build found under one key. With it, the API can tell if another would find the same.

    `passed_over` are faster records than `best` that this compiler has no such kernel for.
    """

    subject: Entry
    templates: list[str] = []
    best: str | None = None
    passed_over: list[str] = []

    def effort(self, options: TuningOptions) -> Effort | None:
        if is_plan(self.subject.key):
            return None
        return Effort.asked(options, self.subject.operator, self.templates)
