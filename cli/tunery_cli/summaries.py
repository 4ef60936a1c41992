"""A job in a few lines, for people."""

from collections.abc import Iterable, Sequence

from tunery.documents import Check, InputTensor, Job, Speed, open_sizes_of
from tunery.documents.releases import Reference, Release
from tunery_cli.tables import printable, table
from tunery_common.accuracy_words import accuracy_facts
from tunery_common.quantities import in_digits

_MOST_SIZES = 6


def summary(job: Job, *more: tuple[str, str]) -> str:
    tuning = job.tuning
    state = f"cache {job.cache}" if job.state == "succeeded" else job.state
    rows = [
        ("Job", f"{job.id} ({job.stage if job.state == 'running' else state})"),
        *([("Waiting", job.waiting.message)] if job.waiting else ()),
        ("Target", target_of(job.target, job.threads)),
        *(("Open", sizes) for sizes in map(_open_sizes, job.open_shape_sets) if sizes),
        (
            "Kernels",
            f"{tuning.tuned} tuned, {tuning.reused} reused, {tuning.default} default "
            f"({tuning.trials} trials in {tuning.seconds:.0f} s)",
        ),
        *([("", tuning.why_stopped)] if tuning.stopped else ()),
        *(accuracy_facts(job.accuracy) if job.accuracy else ()),
        *(_results(job) if job.state == "succeeded" else ()),
        *([("Release", _release(job.release, job))] if job.release else ()),
        *more,
    ]
    return labelled(rows)


def labelled(rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"{label:<10}{printable(text)}" for label, text in rows)


def release_summary(release: Release) -> str:
    note = "current" if release.version == release.current else f"{release.current} is current"
    rows = [
        ("Release", f"{release.reference} ({note})"),
        ("Moved", f"{release.moved_at.astimezone():%F %T} by {release.moved_by}"),
    ]
    for target in release.targets:
        about = f"{target.name}: {target.model_name or target.model[:12]}, job {target.job}"
        rows.append(("Target", about))
        rows += [("URL", target.url)] if target.url else []
    return labelled(rows)


def target_of(name: str, threads: int | None) -> str:
    return f"{name}, {threads} thread{'s' * (threads > 1)}" if threads else name


def latency_of(latency_ms: float, speed: Speed) -> str:
    return " at ".join(filter(None, (f"{in_digits(latency_ms)} ms", speed.timed_at())))


def input_table(inputs: Sequence[InputTensor]) -> str:
    if not any(spec.is_open for spec in inputs):
        return table(("INPUT", "TYPE"), ((spec.name, _kind(spec)) for spec in inputs))
    rows = ((spec.name, _kind(spec), str(spec.typical_shape)) for spec in inputs)
    return table(("INPUT", "TYPE", "TYPICAL SHAPE"), rows)


def _kind(spec: InputTensor) -> str:
    return spec.describe() + ", optional" * spec.optional


def _open_sizes(inputs: Sequence[InputTensor]) -> str:
    sizes = [f"{size} (typically {size.typical})" for size in open_sizes_of(inputs)]
    more = len(sizes) - _MOST_SIZES
    return ", ".join(sizes[:_MOST_SIZES]) + f" and {more} more" * (more > 0)


def _release(name: str, job: Job) -> str:
    if job.release_version:
        return str(Reference(name, job.release_version))
    return f"{name} is left as it was" if job.finished else f"{name}, if the job passes"


def _results(job: Job) -> list[tuple[str, str]]:
    verification, speed = job.verification, job.speed
    if on_host := verification.host_check:
        return [
            ("Verified", "no: the target has no device, so the artifact has not been run"),
            ("Checked", _checked(on_host, "a build for the worker's CPU ")),
            *(("Note", note) for note in on_host.notes),
        ]
    place = f"on {verification.device} " if verification.device else ""
    verified = _checked(verification, place)
    rows = [("Verified", verified), *(("Note", note) for note in verification.notes)]
    rows.append(("Latency", latency_of(job.latency_ms or 0, speed)))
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
    spread = check.rounding_spread
    rounding = f" (rounding alone moves the reference by {spread:.1e})" if spread else ""
    return f"{place}against {check.reference}, error {check.max_error:.1e}{rounding}{gaps}"
