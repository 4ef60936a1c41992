"""What a job was asked for, in words."""

from collections.abc import Sequence
from typing import Any

from tunery.documents import FixedTensor, JobGates, TuningOptions
from tunery_api.context import store
from tunery_common.target_options import GPU_TUNER
from tunery_storage.job_rows import JobRow

_OPTIONS = {
    "pin": "Pinned to the records {:.12}",
    "trials": "At most {} trials",
    "tuner": "The tuner {}",
    "loss_type": "The cost model's loss: {}",
    "early_stopping": "Leave a kernel after {} trials without a gain",
    "ops": "Tune only {}",
    "seed": "Seed {}",
    "number": "At least {} calls in a repeat",
    "repeat": "{} repeats in a timing",
    "min_repeat_ms": "Repeats of at least {} ms",
    "timeout": "At most {} s for a candidate",
    "enable_cpu_cache_flush": "Time with warm caches",
}
_MOST_ARRAYS = 3


def describe_option(name: str, value: Any) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    return _OPTIONS.get(name, f"{name.replace('_', ' ').capitalize()}: {{}}").format(text)


def has_no_device(job: JobRow) -> bool:
    """The operator may have given the target one since the job ended."""
    if job.state == "succeeded":
        return job.verification.host_check is not None
    named = store().settings.targets.get(job.request.target)
    return named is not None and not named.has_device


def chosen_tuning(job: JobRow) -> dict[str, Any]:
    """Beside the budget. Those that its target has imposed are left out: they suit no other."""
    options = job.request.tuning.model_dump(exclude_defaults=True, exclude={"budget_s"})
    if has_no_device(job):
        options.pop("trials", None)
    if job.hardware and job.hardware.gpu and options.get("tuner") == GPU_TUNER:
        del options["tuner"]
    return options


def request_facts(job: JobRow) -> list[tuple[str, list[str]]]:
    """Each label with its lines."""
    wanted = job.request
    facts: dict[str, list[str]] = {
        "Target": [wanted.target + f", which meant {job.target}" * (job.target != wanted.target)],
        "Threads": [_threads(job)],
        "Tuning budget": [_budget(wanted.tuning, has_no_device(job))],
        "Options": [
            *(describe_option(*option) for option in chosen_tuning(job).items()),
            describe_option("pin", wanted.pin) if wanted.pin else "",
            "Tune settled kernels again" * wanted.force,
            "Keep sizes open" * wanted.open,
        ],
        "Precision": [wanted.precision],
        "Error limit": [f"{limit:g}"] if (limit := wanted.effective_max_error) else [],
        "Calibration data": _calibration(job),
        "Kept in float32": wanted.keep_float32,
        **_samples(job),
        "Release": [wanted.release or ""],
        "Gates": _gates(wanted.gates or JobGates()),
        "Submitted": [_submitted(job)],
    }
    return [(label, [*filter(None, lines)]) for label, lines in facts.items() if any(lines)]


def _threads(job: JobRow) -> str:
    if job.request.threads:
        return str(job.request.threads)
    if job.hardware and job.hardware.gpu:
        return ""
    return f"{job.threads}, the target's cores" if job.threads else "The target's cores"


def _budget(options: TuningOptions, is_only_built: bool) -> str:
    given = None if options.budget_s is None else f"{options.budget_s:g} s"
    if is_only_built:
        return f"{given or 'None'}. With no device, there are no trials."
    return given or ("None: until little is left to gain" if options.is_automatic else "None")


def _calibration(job: JobRow) -> list[str]:
    if not (upload_id := job.request.calibration):
        return []
    if stored := store().calibrations.find(job.project, upload_id):
        return [
            f"{stored.document.name or 'Upload'} ({stored.document.sets} sets, {upload_id[:8]})"
        ]
    return [f"Upload {upload_id[:8]}, which has been deleted"]


def _samples(job: JobRow) -> dict[str, list[str]]:
    if not (upload_id := job.request.samples):
        return {"Samples": ["None"]}
    if (stored := store().samples.find(job.project, upload_id)) is None:
        return {"Samples": [f"Upload {upload_id[:8]}, which has been deleted"]}
    inputs, outputs = stored.document.inputs, stored.document.outputs or []
    return {"Sample inputs": _arrays(inputs), "Sample outputs": _arrays(outputs)}


def _arrays(arrays: Sequence[FixedTensor]) -> list[str]:
    lines = [f"{array.name} {array.dtype}{array.shape}" for array in arrays[:_MOST_ARRAYS]]
    return [*lines, f"and {len(arrays) - len(lines)} more" * (len(arrays) > len(lines))]


def _gates(gates: JobGates) -> list[str]:
    most, least = gates.max_latency_ms, gates.min_speedup
    return [
        f"A latency of at most {most:g} ms" if most else "",
        f"A speed-up of at least {least:g} over ONNX Runtime" if least else "",
        "Verified on its target" * gates.require_verified,
    ]


def _submitted(job: JobRow) -> str:
    by = f", by {job.submitted_by}" if job.submitted_by else ""
    return f"{job.public().created_at:%F %R} UTC{by}"
