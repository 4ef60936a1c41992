"""What becomes of a request's options on its target."""

from collections.abc import Sequence

from tunery.documents import InputTensor, JobRequest, TuningOptions
from tunery.documents.precision_options import check_precision_for, unfit_for_target
from tunery.errors import ShapeRequiredError
from tunery_common.field_errors import blaming
from tunery_common.targets import NamedTarget

GPU_TUNER = "metaschedule"


def request_for_target(request: JobRequest, target: NamedTarget | None) -> JobRequest:
    """None is the CPU of a worker that has yet to arrive."""
    is_gpu = bool(target and target.hardware.gpu)
    with blaming("precision"):
        check_precision_for(request.precision, request.target, is_gpu)
    if is_gpu and (request.threads or 1) > 1:
        with blaming("threads"):
            raise unfit_for_target(f"{request.target!r} is a GPU, so it takes no threads")
    if target is None:
        return request
    with blaming("tuning", "tuner"):
        return request.model_copy(update={"tuning": tuning_for_target(request.tuning, target)})


def check_sizes_for_target(
    shape_sets: Sequence[Sequence[InputTensor]], target: NamedTarget | None
) -> None:
    spec = next((spec for inputs in shape_sets for spec in inputs if spec.is_open), None)
    if spec and target and target.hardware.gpu:
        cause = f"A GPU needs fixed sizes, but {spec.name!r} is {spec.describe()}."
        raise ShapeRequiredError(cause, spec.name, spec.typical_shape)


def tuning_for_target(options: TuningOptions, target: NamedTarget) -> TuningOptions:
    if target.hardware.gpu:
        # The others search a list of candidates, and would settle a GPU's workloads on a default.
        if options.tuner not in (TuningOptions().tuner, GPU_TUNER):
            raise unfit_for_target(f"a GPU is tuned by {GPU_TUNER!r}, not by {options.tuner!r}")
        options = options.model_copy(update={"tuner": GPU_TUNER})
    return options if target.has_device else options.model_copy(update={"trials": 0})
