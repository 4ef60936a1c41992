"""What a search for narrower precisions has tried and chosen, and what that costs in accuracy."""

from typing import Literal

from pydantic import BaseModel, Field

LayerPrecision = Literal[
    "float32", "bfloat16", "int8", "int8_rows", "bfloat16_weights", "int8_weights"
]


class OutputAccuracy(BaseModel):
    name: str
    kind: Literal["values", "labels"] = Field(
        description="The error of values is a relative L2 norm. That of labels, which are all "
        "outputs but floats, is the share that changed."
    )
    error: float = Field(description="With the margin.")
    measured_error: float


class Layer(BaseModel):
    """A convolution or a matrix product with constant weights."""

    name: str
    operator: str
    precision: LayerPrecision
    pinned: bool = Field(default=False, description="The request has kept it in float32.")


class MeasuredPlan(BaseModel):
    """A precision for each layer, built with default kernels."""

    layers: dict[LayerPrecision, int] = Field(description="How many have each precision.")
    ms: float
    error: float = Field(description="On the inputs that guide the search, with no margin.")
    chosen: bool = False


class Accuracy(BaseModel):
    error: float = Field(
        description="The worst output's, against the float32 model, on calibration inputs that "
        "were kept out of every choice. It includes a margin for new inputs."
    )
    limit: float
    limit_is_default: bool = False
    measured_error: float = Field(default=0, description="The same, without the margin.")
    outputs: list[OutputAccuracy] = []
    held_out_inputs: int = Field(default=0, description="Those that the error was measured on.")
    float32_reason: str | None = Field(
        default=None, description="If no layer was narrowed: why, as a sentence."
    )
    speedup: float = Field(default=1, description="Over float32, with default kernels in both.")
    times_are_estimates: bool = Field(default=False, description="The target has no device.")
    layers: list[Layer] = []
    plans: list[MeasuredPlan] = Field(default=[], description="Float32 is the first.")
    seconds: float = Field(default=0, description="What the search took of the job's budget.")
    cut_short_at_s: float | None = Field(
        default=None, description="The budget, if a larger one might find a faster plan."
    )


class SearchProgress(BaseModel):
    """How far the job's stage has come, while it calibrates and chooses precisions."""

    done: int = 0
    total: int = 0
    unit: Literal["inputs", "layers", "plans"] = "inputs"
    seconds: float = Field(default=0, description="Since the search began.")
