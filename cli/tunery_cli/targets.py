"""`tunery targets` and `tunery runtime`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tunery_cli import options
from tunery_cli.connection import connect
from tunery_cli.tables import print_list

if TYPE_CHECKING:
    from tunery.documents import TargetInfo


@click.command()
@options.server
@options.as_json
def targets(server: str | None, as_json: bool) -> None:
    """List the targets that a job can name, with their devices."""
    with connect(server) as client:
        found = client.targets()
    print_list(found, as_json, ("NAME", "HARDWARE", "TRIPLE", "CORES", "TUNED ON"), _row, "")


@click.command()
@click.argument("target")
@click.option(
    "--wheel",
    "wheels",
    multiple=True,
    type=options.FILE,
    help="A wheel of apache-tvm or apache-tvm-ffi for that target. With both, pip is not run.",
)
def runtime(target: str, wheels: tuple[Path, ...]) -> None:
    """Fill the folder with the runtime for TARGET's bundles. Run it where the workers run."""
    from tunery_cli.runtime_folders import fill_runtime_folder
    from tunery_common.settings import Settings

    click.echo(fill_runtime_folder(Settings.from_environment(), target, wheels))


def _row(target: "TargetInfo") -> tuple[str, ...]:
    states = Counter(device.state for device in target.devices)
    devices = ", ".join(f"{count} {state}" for state, count in states.items())
    places = {
        "worker": f"the workers ({target.workers} live)",
        "devices": f"devices ({target.tracker_error or devices or 'none'})",
        "nothing": "nothing: it is only built",
    }
    hardware = target.gpu.model if target.gpu else target.cpu
    return (
        target.name,
        hardware or "-",
        target.triple or "-",
        str(target.cores or "-"),
        places[target.runs_on],
    )
