"""`tunery records`: the store of a server, or that of TUNERY_HOME."""

import shutil
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tunery.errors import writing_to
from tunery_cli import options
from tunery_cli.connection import connect
from tunery_cli.tables import print_list

if TYPE_CHECKING:
    from tunery.documents.records import WorkloadRecords

_KEY_SHOWN = 12
_HEADS = ("KEY", "OPERATOR", "CPU", "THREADS", "RECORDS", "SETTLED", "BEST", "TEMPLATE", "TUNER")

_pool = click.option("--pool", is_flag=True, help="The records that every project reads.")
_filters = options.together(
    click.option("--cpu", help="Only targets whose CPU's name holds this."),
    click.option("--threads", type=click.IntRange(1), help="Only this thread count."),
    click.option("--operator", help="Only this operator, such as conv, or plan."),
    click.option("--key", help="Only keys that start so."),
    _pool,
    options.server,
)


@click.group()
def records() -> None:
    """List, export, import and prune tuning records."""


@records.command("list")
@_filters
@options.as_json
def list_command(server: str | None, as_json: bool, **filters: Any) -> None:
    """Show each stored workload with its best record."""
    with connect(server) as client:
        found = list(client.list_records(**filters))
    found.sort(key=lambda each: (each.cpu, each.threads, each.operator, each.key))
    print_list(found, as_json, _HEADS, _row, "No records.")


@records.command("export")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, allow_dash=True, path_type=Path),
    help="[default: standard output]",
)
@click.option("--best", is_flag=True, help="Only what a build would apply, like pick_best.")
@_filters
def export_command(output: Path | None, server: str | None, **wanted: Any) -> None:
    """Write records as JSON Lines."""
    from tunery_cli.output_files import check_export

    if output and str(output) != "-":
        check_export(output)
    # Whole or not at all: a failed export must not ruin an earlier one.
    with connect(server) as client, tempfile.TemporaryFile() as lines:
        client.export_records(lines, **wanted)
        lines.seek(0)
        if output is None or str(output) == "-":
            shutil.copyfileobj(lines, sys.stdout.buffer)
        else:
            with writing_to(output), output.open("wb") as file:
                shutil.copyfileobj(lines, file)


@records.command("import")
@click.argument(
    "files",
    nargs=-1,
    required=True,
    type=click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path),
    metavar="FILE...",
)
@_pool
@options.server
@options.as_json
def import_command(files: tuple[Path, ...], pool: bool, server: str | None, as_json: bool) -> None:
    """Merge files of records into the store. A FILE of - is standard input."""
    with tempfile.TemporaryDirectory(prefix="tunery-") as folder, connect(server) as client:
        paths = [_on_disk(file, Path(folder, str(n))) for n, file in enumerate(files)]
        done = client.import_records(*paths, pool=pool)
    summary = f"{done.added} records added, {done.replaced} replaced, {done.unchanged} unchanged."
    click.echo(done.model_dump_json(indent=2) if as_json else summary)


@records.command("prune")
@click.option(
    "--keep",
    default=1,
    type=click.IntRange(0),
    help="The fastest to keep per workload and template. 0 forgets the workloads.",
)
@click.option(
    "--older-than",
    "older_than_s",
    callback=options.duration,
    help="Only workloads with no new record for so long, as in 30d.",
)
@click.option("--dry-run", is_flag=True, help="Count, and remove nothing.")
@_filters
@options.as_json
def prune_command(server: str | None, as_json: bool, **wanted: Any) -> None:
    """Remove the records that no build needs."""
    with connect(server) as client:
        done = client.prune_records(**wanted)
    verb = "would be removed" if wanted["dry_run"] else "removed"
    summary = f"{done.removed} records {verb}, {done.kept} kept."
    click.echo(done.model_dump_json(indent=2) if as_json else summary)


def _on_disk(file: Path, folder: Path) -> Path:
    """An upload states its size, which a pipe does not know."""
    if file.is_file() and str(file) != "-":
        return file
    folder.mkdir()
    with click.open_file(str(file), "rb") as source, (folder / file.name).open("wb") as copy:
        shutil.copyfileobj(source, copy)
    return folder / file.name


def _row(each: "WorkloadRecords") -> tuple[str, ...]:
    best = each.best
    return (
        each.key[:_KEY_SHOWN],
        each.operator,
        each.cpu,
        str(each.threads),
        f"{each.records} ({each.failed} failed)" if each.failed else str(each.records),
        "yes" if each.settled else "no",
        *((f"{1000 * best.seconds:.4g} ms", best.template, best.tuner) if best else "---"),
    )
