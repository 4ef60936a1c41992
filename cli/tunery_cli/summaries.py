"""A job in a few lines, for people."""

from tunery.documents import Check, Job
from tunery_cli.tables import printable
from tunery_common.quantities import in_digits


def summary(job: Job, *more: tuple[str, str]) -> str:
    tuning = job.tuning
    state = f"cache {job.cache}" if job.state == "succeeded" else job.state
    threads = f", {job.threads} thread{'s' * (job.threads > 1)}" if job.threads else ""
    rows = [
        ("Job", f"{job.id} ({job.stage if job.state == 'running' else state})"),
        ("Target", f"{job.target}{threads}"),
        (
            "Kernels",
            f"{tuning.tuned} tuned, {tuning.reused} reused, {tuning.default} default "
            f"({tuning.trials} trials in {tuning.seconds:.0f} s)",
        ),
        *(_results(job) if job.state == "succeeded" else ()),
        *more,
    ]
    return "\n".join(f"{label:<10}{printable(text)}" for label, text in rows)


def _results(job: Job) -> list[tuple[str, str]]:
    verification, speed = job.verification, job.speed
    if on_host := verification.host_check:
        return [
            ("Verified", "no: the target has no device, so the artifact has not been run"),
            ("Checked", _checked(on_host, "a build for the worker's CPU ")),
        ]
    place = f"on {verification.device} " if verification.device else ""
    verified = _checked(verification, place)
    rows = [("Verified", verified), ("Latency", f"{in_digits(job.latency_ms or 0)} ms")]
    rivals = [
        ("ONNX Runtime", speed.speedup, speed.onnxruntime_ms),
        (
            "the untuned build" + " by its records" * speed.untuned_is_estimate,
            speed.tuning_gain,
            speed.untuned_ms,
        ),
    ]
    ratios = [f"{in_digits(r)}x {name} ({in_digits(ms)} ms)" for name, r, ms in rivals if r and ms]
    return rows + [("Speed", ", ".join(ratios))] * bool(ratios)


def _checked(check: Check, place: str) -> str:
    if check.compared_nothing:
        return f"no: {check.gaps}. Send sample inputs for which the model gives values."
    gaps = f", but {check.gaps}" if check.gaps else ""
    return f"{place}against {check.reference}, error {check.max_error:.1e}{gaps}"
