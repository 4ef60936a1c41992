"""Which options go with which precision. Each front end gives its own names for them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunery.constants import SEARCHED_PRECISIONS
from tunery.errors import InputError

MOST_KEPT_LAYERS, LONGEST_LAYER_NAME = 1000, 1024


@dataclass(frozen=True)
class OptionNames:
    """What a message calls each field of a request."""

    precision: str = "precision"
    calibration: str = "calibration"
    max_error: str = "max_error"
    keep_float32: str = "keep_float32"
    pin: str = "pin"


def precision_problem(fields: Mapping[str, Any], names: OptionNames) -> str | None:
    """What is wrong with a request's `fields`, as sentences."""
    precision, limit = fields.get("precision", "float32"), fields.get("max_error")
    kept, has_data = fields.get("keep_float32") or (), fields.get("calibration") is not None
    if precision not in SEARCHED_PRECISIONS:
        given = [names.calibration] * has_data + [names.max_error] * (limit is not None)
        if given := given + [names.keep_float32] * bool(kept):
            return (
                f"With {names.precision} {precision}, {' and '.join(given)} would have no effect. "
                f"Choose {names.precision} auto, int8 or bfloat16, "
                f"or leave {'them' if given[1:] else 'that'} out."
            )
        return None
    if fields.get("pin") is not None:
        return (
            f"With {names.precision} {precision}, a job chooses its layers' precisions by timing "
            f"them, so {names.pin} cannot repeat it. Compile that job's narrowed.onnx with "
            f"{names.pin} instead, and leave out {names.precision}."
        )
    if not has_data:
        return (
            f"With {names.precision} {precision}, the error is measured on real inputs, and Tunery "
            f"makes none up. Add {names.calibration}: .npz files with one set of inputs each."
        )
    if limit is not None and not 0 < limit < 1:
        return f"Give {names.max_error} as a share above 0 and below 1, such as 0.05 for 5%."
    if len(kept) > MOST_KEPT_LAYERS or not all(0 < len(n) <= LONGEST_LAYER_NAME for n in kept):
        return (
            f"Give {names.keep_float32} at most {MOST_KEPT_LAYERS:,} names or patterns, "
            f"of 1 to {LONGEST_LAYER_NAME:,} characters each."
        )
    return None


def check_precision_options(fields: Mapping[str, Any], names: OptionNames) -> None:
    """A `JobRequest` has the same rules, under its fields' names."""
    if problem := precision_problem(fields, names):
        raise InputError("invalid_request", problem)


def check_precision_for(precision: str, target: str, is_gpu: bool) -> None:
    if is_gpu and precision in SEARCHED_PRECISIONS:
        raise unfit_for_target(
            f"precision {precision} is for CPUs, and {target!r} is a GPU. It can use float16"
        )
    if not is_gpu and precision == "float16":
        raise unfit_for_target(f"float16 is for GPUs, and {target!r} is a CPU")


def unfit_for_target(cause: str) -> InputError:
    return InputError("invalid_request", f"The options do not fit the target: {cause}.")
