"""`tunery bench`: an artifact beside ONNX Runtime, on this machine."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from tunery.arrays import Array, read_npz, shapes_of
from tunery.client.gates import Gates
from tunery.documents import (
    InputTensor,
    Model,
    OpenSize,
    TensorSpec,
    open_sizes_of,
)
from tunery.documents.manifest import NARROWED
from tunery.errors import InputError, quoted
from tunery.runtime.model import CompiledModel, load
from tunery_cli import statuses
from tunery_cli.bench_checks import check_artifact
from tunery_cli.local_model import local_model
from tunery_cli.options import UNNAMED
from tunery_common.accuracy_words import error_in_digits
from tunery_common.core_kinds import on_timing_cores
from tunery_common.quantities import in_digits
from tunery_common.shape_sets import ShapeSet, ShapeSets
from tunery_compiler.frontend.source import as_onnx
from tunery_compiler.measuring import racing
from tunery_compiler.measuring.artifact_race import RaceResult, slower_than_peer
from tunery_compiler.measuring.execution import run_repeatably
from tunery_compiler.verification.reference import UNOPTIMISED, reference_case
from tunery_compiler.verification.sizes import with_typical

_MOST_ROUNDS = 1000


@on_timing_cores()
def bench_artifact(
    directory: Path,
    files: Sequence[Path],
    inputs: Path | None,
    shapes: Sequence[Mapping[str, list[Any]]],
    duration_s: float,
    gates: Gates,
    as_json: bool,
) -> None:
    artifact = load(directory)
    if inputs and any(shapes):
        raise InputError("invalid_request", "The inputs have their own shapes. Leave out --shape.")
    specs = _chosen_inputs(artifact, inputs, _sole_set(artifact, shapes))
    with contextlib.ExitStack() as stack:
        model, source = stack.enter_context(local_model(files))
        _check_model(model, specs)
        onnx = stack.enter_context(
            as_onnx(replace(source, shape_sets=[specs], sample_inputs=inputs))
        )
        case = reference_case(onnx)
        if UNOPTIMISED in case.reference:
            message = f"ONNX Runtime runs this model only {UNOPTIMISED}, so a race would be unfair."
            raise InputError("no_reference", message)
        agreement = check_artifact(directory, run_repeatably(artifact, case.inputs), case)
        runs: dict[str, racing.Run] = {
            racing.TUNERY: partial(artifact.run, case.inputs),
            racing.ONNX_RUNTIME: racing.onnx_runtime(onnx.model, case.inputs, artifact.threads),
        }
        times = racing.race(runs, artifact.threads, _MOST_ROUNDS, limit_s=duration_s)
    result, rounds = RaceResult(times), len(times.seconds[racing.TUNERY])
    latency_ms, speed = result.latency_ms, result.speed
    speed.input_shapes = shapes_of(case.inputs)
    assert latency_ms and speed.onnxruntime_ms and speed.speedup
    if as_json:
        figures = {
            "latency_ms": latency_ms,
            "input_shapes": speed.input_shapes,
            **speed.model_dump(include={"onnxruntime_ms", "speedup"}),
        }
        method: dict[str, object] = {
            "max_error": agreement.max_error,
            "threads": artifact.threads,
            "rounds": rounds,
        }
        if agreement.limit:
            method["accuracy"] = {"error": agreement.narrowing_error, "limit": agreement.limit}
        click.echo(json.dumps(figures | method, indent=2))
    else:
        click.echo(f"Tunery        {in_digits(latency_ms)} ms")
        click.echo(f"ONNX Runtime  {in_digits(speed.onnxruntime_ms)} ms, on the CPU")
        click.echo(f"Speed-up      {in_digits(speed.speedup)}x, the median of {rounds} rounds")
        click.echo(f"Inputs        {speed.timed_at()}")
        click.echo(f"Threads       {artifact.threads}")
        if agreement.max_error is not None:
            against = f", against {NARROWED}" * bool(agreement.limit)
            click.echo(f"Error         {agreement.max_error:.1e} of the largest output{against}")
        if agreement.narrowing_error is not None:
            click.echo(
                f"Accuracy      error {error_in_digits(agreement.narrowing_error)} on these "
                f"inputs. The limit of {agreement.limit:g} is for those like its calibration data."
            )
    for warning in slower_than_peer(latency_ms, speed):
        click.echo(f"Warning: {warning}", err=True)
    if failures := gates.of_speed(latency_ms, speed):
        click.echo(f"Error: A release gate failed: {'; '.join(failures)}.", err=True)
        raise SystemExit(statuses.GATE_FAILED)


def _chosen_inputs(
    artifact: CompiledModel, inputs: Path | None, shapes: Mapping[str, list[int]]
) -> list[InputTensor]:
    """With fixed sizes: those of the samples or of `shapes`, and else the typical ones."""
    if inputs:
        arrays = read_npz(inputs)
        # Inputs that fit go to the reference first, which can be stopped if a loop never ends.
        sets = (
            [s for s in specs if s.name in arrays or not s.optional]
            for specs in artifact.shape_sets
        )
        if all(ShapeSet(specs).misfit(arrays) for specs in sets):
            artifact.run(arrays)  # It names what does not fit.
    else:
        tries = [_stand_ins(specs, shapes) for specs in artifact.shape_sets]
        pairs = zip(map(ShapeSet, artifact.shape_sets), tries, strict=True)
        arrays = next((each for specs, each in pairs if not specs.misfit(each)), tries[0])
        ShapeSets(artifact.shape_sets).position_for(arrays)  # So does this.
    given = (spec for spec in artifact.inputs if spec.name in arrays)  # Else it has its default.
    return [spec.model_copy(update={"shape": list(arrays[spec.name].shape)}) for spec in given]


def _stand_ins(specs: Sequence[InputTensor], shapes: Mapping[str, list[int]]) -> dict[str, Array]:
    """Arrays that take no memory. An input that `shapes` leaves out follows the others' sizes."""
    axes = (
        pair for spec in specs for pair in zip(spec.shape, shapes.get(spec.name, ()), strict=False)
    )
    sizes = {size.name: size.typical for size in open_sizes_of(specs)}
    sizes |= {size.name: given for size, given in axes if isinstance(size, OpenSize)}
    return {
        s.name: np.broadcast_to(np.zeros((), s.dtype), shapes.get(s.name, s.typical_shape))
        for s in with_typical(specs, sizes)
    }


def _sole_set(
    artifact: CompiledModel, sets: Sequence[Mapping[str, list[Any]]]
) -> Mapping[str, list[int]]:
    shapes, names = dict(sets[0]), [spec.name for spec in artifact.inputs]
    if sets[1:] or not all(isinstance(size, int) for shape in shapes.values() for size in shape):
        raise InputError("invalid_shape", "A race needs one shape for an input, in whole numbers.")
    if UNNAMED in shapes and len(names) == 1:
        return {names[0]: shapes[UNNAMED]}
    if not shapes.keys() <= set(names):
        message = f"The model's inputs are {quoted(names)}. Say which is meant: --shape NAME=..."
        raise InputError("unknown_input", message)
    return shapes


def _check_model(model: Model, specs: Sequence[InputTensor]) -> None:
    def fits(declared: TensorSpec, spec: InputTensor) -> bool:
        shape = spec.shape if declared.shape is None else declared.shape
        return (
            (declared.name, len(shape)) == (spec.name, len(spec.shape))
            and (declared.dtype == spec.dtype or model.format == "mxnet")
            and all(
                n == own or not isinstance(n, int) for n, own in zip(shape, spec.shape, strict=True)
            )
        )

    names = {spec.name for spec in specs}
    declared = [*model.inputs, *(s for s in model.optional_inputs or () if s.name in names)]
    if len(declared) != len(specs) or not all(map(fits, declared, specs)):
        taken = ", ".join(f"{spec.name!r} as {spec.describe()}" for spec in model.inputs)
        message = f"The artifact is not of this model, which takes {taken}."
        raise InputError("invalid_shape", message)
