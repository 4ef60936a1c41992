"""The command line. Each command imports what it needs, so that the others start quickly."""

import sys
from pathlib import Path
from typing import Any, get_args

import click

from tunery.errors import InputError, TuneryError, validated
from tunery.settings import Settings
from tunery.types import HOST, JobRequest, Precision, TuningOptions
from tunery.versions import TUNERY_VERSION
from tunery_cli import options
from tunery_cli.devices import device, tracker
from tunery_cli.operating import gc, tokens
from tunery_cli.records import records
from tunery_cli.tuning_options import tuning_options

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(TUNERY_VERSION)
def tunery() -> None:
    """Compile ONNX and MXNet models into native libraries, tuned for the machine they run on."""


for _command in (records, tokens, gc, tracker, device):
    tunery.add_command(_command)


@tunery.command()
@options.listening(8000)
@click.option("--workers", default=1, type=click.IntRange(0), help="0 is the API alone.")
def serve(host: str, port: int, workers: int) -> None:
    """Run the API and its workers."""
    from tunery_cli.serve import run_service

    run_service(_service_settings(), host, port, workers)


@tunery.command()
def worker() -> None:
    """Run one worker."""
    from tunery_storage.store import Store
    from tunery_worker.consumer import Consumer

    store = Store(_service_settings())
    store.blobs.check()
    Consumer(store).run()


@tunery.command("compile")
@click.argument("files", nargs=-1, required=True, type=_FILE, metavar="FILE...")
@click.option("-o", "--output", required=True, type=_FOLDER, help="Where the artifact goes.")
@click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=options.shapes,
    metavar="NAME=1,3,224,224",
    help="The shape of an input that has open dimensions. A sole input needs no NAME=. "
    "Repeat an input for each further set of shapes.",
)
@click.option(
    "--dtype",
    "dtypes",
    multiple=True,
    callback=options.by_name,
    metavar="NAME=float32",
    help="The type of an MXNet input [default: float32]. For ONNX, the type it must have.",
)
@click.option("--target", default=HOST, help="The hardware to build for, such as raspberry-pi-4.")
@click.option(
    "--precision",
    default="float32",
    type=click.Choice(get_args(Precision)),
    help="What a GPU's tuned kernels keep their tensors in.",
)
@click.option("--threads", type=click.IntRange(1), help="[default: the target's cores]")
@tuning_options
@click.option("--force", is_flag=True, help="Tune settled workloads too.")
@click.option("--pin", type=_FILE, help="Build from this records.jsonl alone, with no trials.")
@click.option("--sample-inputs", type=_FILE, help="An .npz of inputs to verify with.")
@click.option("--sample-outputs", type=_FILE, help="An .npz of the outputs that they must give.")
@options.server
@options.as_json
def compile_command(
    files: tuple[Path, ...],
    output: Path,
    pin: Path | None,
    sample_inputs: Path | None,
    sample_outputs: Path | None,
    server: str | None,
    as_json: bool,
    **fields: Any,
) -> None:
    """Tune, build and verify a model.

    FILE... is an ONNX model with its external data, an MXNet symbol with its params, or one
    archive of either.
    """
    from tunery_cli.compile import compile_files

    if sample_outputs and not sample_inputs:
        raise click.UsageError("--sample-outputs needs the --sample-inputs that gave them.")
    tuning = {name: fields.pop(name) for name in TuningOptions.model_fields}
    uploads = {"model": "", "pin": "" if pin else None}  # Their ids follow once they are sent.
    request = validated(JobRequest, {**uploads, "tuning": tuning, **fields})
    compile_files(files, request, sample_inputs, sample_outputs, pin, output, server, as_json)


@tunery.command()
@click.argument("directory", type=_FOLDER)
@click.option("--inputs", required=True, type=_FILE, help="An .npz with an array per input.")
@click.option(
    "--outputs",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The .npz to write.",
)
def run(directory: Path, inputs: Path, outputs: Path) -> None:
    """Run the artifact in DIRECTORY."""
    from tunery.arrays import read_npz, write_npz
    from tunery.runtime import load

    results = load(directory).run(read_npz(inputs))
    with options.writing_to(outputs):
        write_npz(outputs, results)


def _service_settings() -> Settings:
    from tunery_cli import logs

    settings = Settings.from_environment()
    logs.start_logging(settings)
    logs.warn_of_misspelt_settings()
    return settings


def main() -> None:
    try:
        tunery(prog_name="tunery")
    except TuneryError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(2 if isinstance(error, InputError) else 1)
