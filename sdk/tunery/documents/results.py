"""Whether an artifact is right, and how fast it is."""

from typing import Literal

from pydantic import BaseModel, Field

from tunery.documents.tensors import describe_shapes


class Check(BaseModel):
    status: Literal["passed", "failed", "not_run"] = Field(
        default="not_run", description="It is also `not_run` if there was no value to compare."
    )
    reference: str | None = Field(default=None, description="The one that decided.")
    inputs: Literal["samples", "generated"] | None = None
    input_shapes: list[dict[str, list[int]]] = Field(
        default=[], description="The inputs' shapes in each run that was compared."
    )
    max_error: float | None = Field(
        default=None, description="As a share of the output's largest magnitude, outliers aside."
    )
    rounding_spread: float | None = Field(
        default=None,
        description="If the model needed that allowance: how far its rounding alone "
        "moves the reference, as such a share.",
    )
    empty_outputs: list[str] = Field(
        default=[], description="Those with no elements, of which only the shape was compared."
    )
    notes: list[str] = Field(
        default=[],
        description="What was done about random operators, or about a model that magnifies "
        "rounding, in sentences.",
    )
    onnxruntime_disagrees: bool | None = Field(
        default=None,
        description="After a failure: whether ONNX Runtime disagrees with the artifact too. "
        "False if only the sample outputs do, and null if it cannot run the model.",
    )

    @property
    def compared_nothing(self) -> bool:
        """Whether the model was run, but every output was empty or NaN."""
        return self.status == "not_run" and self.reference is not None

    @property
    def gaps(self) -> str | None:
        """What the check had no values for, as a clause."""
        gaps = ["no value was compared"] * self.compared_nothing
        if names := self.empty_outputs:
            listed = ", ".join(map(repr, names))
            gaps.append(f"outputs {listed} are empty" if names[1:] else f"output {listed} is empty")
        elif gaps:
            gaps.append("the outputs hold only NaN")
        return ", since ".join(gaps) or None


class Verification(Check):
    device: str | None = Field(default=None, description="The tracker's device that ran it.")
    host_check: Check | None = Field(
        default=None,
        description="For a target with no device: how the same graph fared when built for the "
        "worker's CPU. The artifact itself has not been run.",
    )


class Speed(BaseModel):
    """The artifact beside its rivals, timed by turns. A ratio above 1 is in its favour."""

    input_shapes: dict[str, list[int]] | None = Field(
        default=None, description="The inputs' shapes for `latency_ms` and for these times."
    )
    onnxruntime_ms: float | None = None
    speedup: float | None = Field(
        default=None, description="Over ONNX Runtime: its time, over the artifact's."
    )
    not_compared: str | None = Field(default=None, description="Why there is no `speedup`.")
    untuned_ms: float | None = Field(default=None, description="With default kernels alone.")
    tuning_gain: float | None = Field(default=None, description="Over that untuned build.")
    untuned_is_estimate: bool = Field(
        default=False, description="Those two follow from records: the job made no trials."
    )

    def timed_at(self, most: int = 3) -> str:
        """`input_shapes` in words. It is empty for a job of an earlier release."""
        return describe_shapes(self.input_shapes or {}, most)
