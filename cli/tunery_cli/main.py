"""The command line. A command imports what it needs only when it runs, so help opens at once."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tunery.constants import HOST, MOST_SEED, OPTION_HELP, VERSION
from tunery.errors import TuneryError, validated, writing_to
from tunery_cli import options
from tunery_cli.devices import device, tracker
from tunery_cli.download import download
from tunery_cli.jobs import cancel, jobs, logs
from tunery_cli.operating import gc, tokens
from tunery_cli.options import FILE, FOLDER
from tunery_cli.precision_options import check_precision_flags, precision_options
from tunery_cli.records import records
from tunery_cli.releases import releases
from tunery_cli.statuses import status_of
from tunery_cli.tables import printable
from tunery_cli.targets import runtime, targets
from tunery_cli.tuning_options import tuning_options
from tunery_common.processes import collect_less_often

if TYPE_CHECKING:
    from tunery_common.settings import Settings


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(VERSION)
def tunery() -> None:
    """Compile ONNX and MXNet models into native libraries, tuned for the machine they run on."""


for _command in (
    jobs,
    logs,
    cancel,
    download,
    releases,
    targets,
    runtime,
    records,
    tokens,
    gc,
    tracker,
    device,
):
    tunery.add_command(_command)


@tunery.command()
@options.listening(8000)
@click.option("--workers", default=1, type=click.IntRange(0), help="0 is the API alone.")
@click.option(
    "--api-processes",
    type=click.IntRange(1, 64),
    help="Each uses up to one core. [default: one for each core, up to 4]",
)
def serve(host: str, port: int, workers: int, api_processes: int | None) -> None:
    """Run the API and its workers."""
    from tunery_cli.serve import run_service

    run_service(_service_settings(), host, port, workers, api_processes)


@tunery.command()
def worker() -> None:
    """Run one worker."""
    from tunery_storage.store import Store
    from tunery_worker.consumer import Consumer

    store = Store(_service_settings())
    store.blobs.check()
    Consumer(store).run()


@tunery.command("compile")
@options.files
@options.output
@options.signature
@click.option(
    "--target",
    "targets",
    multiple=True,
    default=[HOST],
    metavar="NAME",
    help="The hardware to build for: see `tunery targets`. Repeat it for a folder each.",
)
@precision_options
@click.option("--threads", type=click.IntRange(1), help="[default: the target's cores]")
@tuning_options
@click.option("--force", is_flag=True, help=OPTION_HELP["force"])
@click.option("--pin", type=FILE, help="Build from this records.jsonl alone, with no trials.")
@click.option("--sample-inputs", type=FILE, help="An .npz of inputs to verify with.")
@click.option("--sample-outputs", type=FILE, help="An .npz of the outputs that they must give.")
@options.gates
@click.option("--release", metavar="NAME", help=OPTION_HELP["release"])
@options.server
@options.as_json
def compile_command(
    files: tuple[Path, ...],
    output: Path,
    targets: tuple[str, ...],
    calibration: Path | None,
    pin: Path | None,
    sample_inputs: Path | None,
    sample_outputs: Path | None,
    server: str | None,
    as_json: bool,
    **fields: Any,
) -> None:
    """Tune, build and verify a model.

    FILE... is an ONNX model with its external data, an MXNet symbol with its params, or one
    archive of either. An .npz among them is taken for --sample-inputs.
    """
    from tunery.documents import JobRequest, TuningOptions
    from tunery.documents.releases import check_release_name
    from tunery.sample_files import split_samples
    from tunery_cli.compile import CompileOptions, run_compile

    model, sample_inputs = split_samples(files, sample_inputs, sample_outputs)
    if sample_outputs and not sample_inputs:
        raise click.UsageError("--sample-outputs needs the --sample-inputs that gave them.")
    gates = options.read_gates(fields)
    if fields["release"] is not None:
        check_release_name(fields["release"])
    tuning = {name: fields.pop(name) for name in TuningOptions.model_fields}
    # Their ids follow once they are sent.
    uploads = {"model": "", "pin": "" if pin else None, "calibration": "" if calibration else None}
    check_precision_flags(uploads | fields)
    request = validated(JobRequest, {**uploads, "tuning": tuning, "gates": gates, **fields})
    distinct = list(dict.fromkeys(targets))
    given = CompileOptions(
        model, calibration, pin, sample_inputs, sample_outputs, request, distinct, output
    )
    run_compile(given, server, as_json)


@tunery.command()
@click.argument(
    "paths",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, path_type=Path),
    metavar="FILE... | DIR",
)
@options.signature
@click.option("--sample-inputs", type=FILE, help="An .npz of inputs to take sizes from.")
@options.as_json
def inspect(
    paths: tuple[Path, ...], sample_inputs: Path | None, as_json: bool, **fields: Any
) -> None:
    """Show a model's inputs and operators, and whether it can be compiled.

    For the artifact in DIR, show its inputs, outputs, target, latency and accuracy.
    """
    from tunery.documents import JobRequest

    if not any(path.is_dir() for path in paths):
        from tunery_cli.inspection import inspect_files

        inspect_files(paths, sample_inputs, validated(JobRequest, {"model": "", **fields}), as_json)
    elif paths[1:] or sample_inputs or any([*fields["shapes"], fields["dtypes"], fields["open"]]):
        raise click.UsageError("Give a model's files, or only an artifact's folder.")
    else:
        from tunery_cli.artifact_inspection import inspect_artifact

        inspect_artifact(paths[0], as_json)


@tunery.command()
@click.argument("directory", type=FOLDER)
@options.files
@click.option("--inputs", type=FILE, help="An .npz with an array per input. [default: generated]")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=options.shapes,
    metavar="NAME=1,128",
    help="The shape of a generated input. [default: the typical one]",
)
@click.option("--duration", default="5s", callback=options.duration, help="How long to race.")
@options.speed_gates
@options.as_json
def bench(
    directory: Path,
    files: tuple[Path, ...],
    inputs: Path | None,
    shapes: list[dict[str, list[Any]]],
    duration: float,
    as_json: bool,
    **limits: Any,
) -> None:
    """Race the artifact in DIRECTORY against ONNX Runtime, on this machine.

    FILE... is the model that it was compiled from.
    """
    from tunery.sample_files import split_samples
    from tunery_cli.bench import bench_artifact

    model, inputs = split_samples(files, inputs)
    bench_artifact(directory, model, inputs, shapes, duration, options.read_gates(limits), as_json)


@tunery.command()
@options.server
@options.as_json
def doctor(server: str | None, as_json: bool) -> None:
    """Check this installation and its settings, or a server."""
    from tunery_cli.doctor import run_doctor

    run_doctor(server, as_json)


@tunery.command()
@click.argument("directory", type=FOLDER)
@click.option("--inputs", required=True, type=FILE, help="An .npz with an array per input.")
@click.option(
    "--outputs",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .npz to write.",
)
@click.option(
    "--seed", type=click.IntRange(0, MOST_SEED), metavar="N", help="Makes random operators repeat."
)
def run(directory: Path, inputs: Path, outputs: Path, seed: int | None) -> None:
    """Run the artifact in DIRECTORY."""
    from tunery.arrays import read_npz, write_npz
    from tunery.runtime.model import load
    from tunery_cli.output_files import check_outputs

    check_outputs(outputs, inputs, directory)
    results = load(directory, seed=seed).run(read_npz(inputs))
    with writing_to(outputs):
        write_npz(outputs, results)


def _service_settings() -> "Settings":
    from tunery_cli.service_log import start_logging, warn_of_misspelt_settings
    from tunery_common.settings import Settings

    settings = Settings.from_environment()
    start_logging(settings)
    warn_of_misspelt_settings()
    return settings


def main() -> None:
    collect_less_often()
    try:
        tunery(prog_name="tunery")
    except TuneryError as error:
        click.echo(f"Error: {printable(error.message)}", err=True)
        sys.exit(status_of(error))
