"""A job's tuning: its options, and what it has done."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tunery.constants import OPTION_HELP, LossType, TuningDefaults
from tunery.documents.base import Request

Operator = Literal[
    "attention",
    "average_pool",
    "block_dense",
    "chain",
    "concatenate",
    "conv",
    "dense",
    "matmul",
    "max_pool",
    "normalise",
    "rotary",
    "softmax",
    "transpose",
]
StopReason = Literal["converged", "small_gain", "time_limit", "budget", "trials", "early_stopping"]
_STOP_REASONS: dict[StopReason, str] = {
    "converged": "little was left to gain",
    "small_gain": "it gained too little to be worth more time",
    "time_limit": "it reached the time limit for a job with no budget",
    "budget": "its budget was spent",
    "trials": "it reached its limit of trials",
    "early_stopping": "every kernel had stopped gaining",
}
_RELAY_NAMES = {
    "avg_pool2d": "average_pool",
    "batch_matmul": "matmul",
    "conv1d": "conv",
    "conv2d": "conv",
    "layer_norm": "normalise",
    "max_pool2d": "max_pool",
}


def _our_operator(name: Any) -> Any:
    if not isinstance(name, str):
        return name
    bare = name.strip().lower().removeprefix("nn.")
    return _RELAY_NAMES.get(bare, bare)


class TuningOptions(Request):
    """Named as in AutoTVM, where it has the option."""

    # Left out unless it is set, since a server or a worker of an earlier release refuses null.
    budget_s: float | None = Field(
        default=None,
        ge=0,
        le=7 * 86400,
        description=OPTION_HELP["budget_s"],
        exclude_if=lambda seconds: seconds is None,
    )
    trials: int | None = Field(default=None, ge=0, lt=2**31, description=OPTION_HELP["trials"])
    tuner: str = Field(
        default=TuningDefaults.tuner, max_length=64, description="The search algorithm."
    )
    loss_type: LossType = Field(
        default=TuningDefaults.loss_type,
        description="Whether `xgb` learns the order of times, or the times.",
    )
    early_stopping: int | None = Field(
        default=None,
        ge=1,
        lt=2**31,
        description=OPTION_HELP["early_stopping"],
    )
    ops: list[Annotated[Operator, BeforeValidator(_our_operator)]] | None = Field(
        default=None, min_length=1, description="Tune only workloads of these operators."
    )
    seed: int = Field(default=TuningDefaults.seed, ge=0, lt=2**63, description=OPTION_HELP["seed"])
    number: int = Field(
        default=TuningDefaults.number, ge=1, le=10**6, description=OPTION_HELP["number"]
    )
    repeat: int = Field(
        default=TuningDefaults.repeat, ge=1, le=1000, description=OPTION_HELP["repeat"]
    )
    min_repeat_ms: float = Field(
        default=TuningDefaults.min_repeat_ms,
        ge=0,
        le=60_000,
        description=OPTION_HELP["min_repeat_ms"],
    )
    timeout: float | None = Field(
        default=None, gt=0, le=86400, description="Seconds to build, and to time, one candidate."
    )
    enable_cpu_cache_flush: bool = Field(
        default=TuningDefaults.enable_cpu_cache_flush,
        description=OPTION_HELP["enable_cpu_cache_flush"],
    )

    @property
    def is_automatic(self) -> bool:
        """Whether tuning decides for itself when to stop."""
        return self.budget_s is None and self.trials is None and self.early_stopping is None

    @property
    def fixed_budget_s(self) -> float:
        """For a search for precisions, and for tuning that is not automatic."""
        return TuningDefaults.budget_s if self.budget_s is None else self.budget_s

    @property
    def limit_s(self) -> float:
        """The longest that the two may take together."""
        return TuningDefaults.longest_s if self.is_automatic else self.fixed_budget_s


class TuningSummary(BaseModel):
    """At a job's end, `kernels` equals `reused + tuned + default`."""

    kernels: int = 0
    reused: int = 0
    tuned: int = 0
    default: int = 0
    trials: int = 0
    seconds: float = 0.0
    stopped: StopReason | None = Field(
        default=None,
        description="Why the trials ended. Left out until then, and if none were needed.",
        exclude_if=lambda reason: reason is None,
    )

    @property
    def why_stopped(self) -> str:
        """A sentence, or nothing."""
        return f"Tuning stopped because {_STOP_REASONS[self.stopped]}." if self.stopped else ""
