"""`tunery bench`: an artifact beside ONNX Runtime, on this machine."""

import json
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

from tunery.arrays import read_npz
from tunery.client.gates import Gates
from tunery.documents import JobRequest, Model
from tunery.errors import InputError, TuneryError
from tunery.runtime.model import CompiledModel, load
from tunery_cli import statuses
from tunery_cli.local_model import local_model
from tunery_common.quantities import in_digits
from tunery_compiler.building.manifest import read_manifest
from tunery_compiler.frontend.source import Source, as_onnx
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.artifact_race import RaceResult, slower_than_peer
from tunery_compiler.verification.reference import UNOPTIMISED, reference_case
from tunery_compiler.verification.verdicts import Verifier
from tunery_formats.shapes import resolve_shape_sets

_MOST_ROUNDS = 1000


def bench_artifact(
    directory: Path,
    files: Sequence[Path],
    inputs: Path | None,
    duration_s: float,
    gates: Gates,
    as_json: bool,
) -> None:
    artifact = load(directory)
    in_float16 = read_manifest(directory).target.precision == "float16"
    with (
        local_model(files) as (model, source),
        as_onnx(_fitted(source, model, artifact, inputs)) as onnx,
    ):
        case = reference_case(onnx)
        if UNOPTIMISED in case.reference:
            message = f"ONNX Runtime runs this model only {UNOPTIMISED}, so a race would be unfair."
            raise InputError("no_reference", message)
        comparison = Verifier(case, in_float16).judge(artifact.run(case.inputs)).comparison
        if comparison.mismatch:
            message = f"The artifact disagrees with {case.reference}: {comparison.mismatch}."
            raise TuneryError("verification_failed", f"{message} Was it built from these files?")
        runs: dict[str, racing.Run] = {
            racing.TUNERY: partial(artifact.run, case.inputs),
            racing.ONNX_RUNTIME: racing.onnx_runtime(onnx.model, case.inputs, artifact.threads),
        }
        times = racing.race(runs, artifact.threads, _MOST_ROUNDS, limit_s=duration_s)
    result, rounds = RaceResult(times), len(times.seconds[racing.TUNERY])
    latency_ms, speed = result.latency_ms, result.speed
    assert latency_ms and speed.onnxruntime_ms and speed.speedup
    if as_json:
        figures = {
            "latency_ms": latency_ms,
            **speed.model_dump(include={"onnxruntime_ms", "speedup"}),
        }
        method = {"max_error": comparison.max_error, "threads": artifact.threads, "rounds": rounds}
        click.echo(json.dumps(figures | method, indent=2))
    else:
        click.echo(f"Tunery        {in_digits(latency_ms)} ms")
        click.echo(f"ONNX Runtime  {in_digits(speed.onnxruntime_ms)} ms, on the CPU")
        click.echo(f"Speed-up      {in_digits(speed.speedup)}x, the median of {rounds} rounds")
        click.echo(f"Threads       {artifact.threads}")
        click.echo(f"Error         {comparison.max_error:.1e} of the largest output")
    for warning in slower_than_peer(latency_ms, speed):
        click.echo(f"Warning: {warning}", err=True)
    if failures := gates.of_speed(latency_ms, speed.speedup):
        click.echo(f"Error: A release gate failed: {'; '.join(failures)}.", err=True)
        raise SystemExit(statuses.GATE_FAILED)


def _fitted(source: Source, model: Model, artifact: CompiledModel, inputs: Path | None) -> Source:
    """With the shapes of the inputs, or else the artifact's first."""
    shapes = {spec.name: spec.shape for spec in artifact.inputs}
    if inputs:
        artifact.run(arrays := read_npz(inputs))  # It names what does not fit.
        shapes = {name: list(array.shape) for name, array in arrays.items()}
    dtypes = {spec.name: spec.dtype for spec in artifact.inputs}
    request = JobRequest.model_construct(model="", shapes=shapes, dtypes=dtypes)
    try:
        return replace(
            source, shape_sets=resolve_shape_sets(model, request, None), sample_inputs=inputs
        )
    except InputError as error:
        raise InputError(error.code, f"The artifact is not of this model. {error}") from error
