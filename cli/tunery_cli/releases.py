"""`tunery releases`: those of a server, or those of TUNERY_HOME."""

import itertools
from typing import TYPE_CHECKING, Any

import click

from tunery_cli import options
from tunery_cli.connection import connect
from tunery_cli.tables import print_list

if TYPE_CHECKING:
    from tunery.documents.releases import Move, Release

_name = click.argument("name")


@click.group()
def releases() -> None:
    """List releases, promote jobs, and roll back."""


@releases.command("list")
@click.argument("name", required=False)
@click.option("--limit", type=click.IntRange(1, 10**9), help="The most to list.")
@options.server
@options.as_json
def list_command(name: str | None, limit: int | None, server: str | None, as_json: bool) -> None:
    """Show each release's current version, or the history of the release NAME."""
    with connect(server) as client:
        if name is None:
            found = list(itertools.islice(client.releases(), limit))
            heads = ("NAME", "VERSION", "MODEL", "TARGETS", "MOVED", "BY")
            print_list(found, as_json, heads, _release_row, "No releases.")
        else:
            moves = list(itertools.islice(client.release_history(name), limit))
            heads_of_moves = ("VERSION", "ACTION", "MOVED", "BY", "JOBS")
            print_list(moves, as_json, heads_of_moves, _move_row, "No moves.")


@releases.command()
@click.argument("name", metavar="NAME[@VERSION]")
@options.server
@options.as_json
def show(name: str, server: str | None, as_json: bool) -> None:
    """Show a version, with the job for each of its targets."""
    with connect(server) as client:
        show_release(client.release(name), as_json)


@releases.command()
@_name
@click.argument("jobs", nargs=-1, required=True, metavar="JOB...")
@click.option("--drop-others", is_flag=True, help="Leave out the targets that no JOB is for.")
@options.gates
@options.server
@options.as_json
def promote(
    name: str,
    jobs: tuple[str, ...],
    drop_others: bool,
    server: str | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Make succeeded jobs, one for each target, the next version of the release NAME."""
    gates = options.read_gates(limits)
    with connect(server) as client:
        show_release(client.promote(name, *jobs, gates=gates, drop_others=drop_others), as_json)


@releases.command()
@_name
@click.option("--to", type=click.IntRange(1, 10**9 - 1), help="Return to this version instead.")
@options.server
@options.as_json
def rollback(name: str, to: int | None, server: str | None, as_json: bool) -> None:
    """Return to the version that the current one replaced."""
    with connect(server) as client:
        show_release(client.rollback(name, to), as_json)


@releases.command()
@_name
@click.option(
    "--keep",
    required=True,
    type=click.IntRange(0, 10**9 - 1),
    help="How many rollbacks must stay possible.",
)
@click.option("--dry-run", is_flag=True, help="List them, and remove nothing.")
@options.server
@options.as_json
def prune(name: str, keep: int, dry_run: bool, server: str | None, as_json: bool) -> None:
    """Give up old versions, so that their jobs can be deleted."""
    with connect(server) as client:
        done = client.prune_release(name, keep, dry_run=dry_run)
    removed, kept = (", ".join(map(str, each)) or "none" for each in (done.removed, done.kept))
    summary = f"Versions {'that would be ' * dry_run}removed: {removed}. Kept: {kept}."
    click.echo(done.model_dump_json(indent=2) if as_json else summary)


@releases.command()
@_name
@options.server
def delete(name: str, server: str | None) -> None:
    """Delete a release that has only one version left, with its history. Its jobs stay."""
    with connect(server) as client:
        client.delete_release(name)
    click.echo(f"Release {name} is deleted.")


def show_release(release: "Release", as_json: bool) -> None:
    from tunery_cli.summaries import release_summary

    click.echo(release.model_dump_json(indent=2) if as_json else release_summary(release))


def _release_row(release: "Release") -> tuple[str, ...]:
    models = dict.fromkeys(each.model_name or each.model[:12] for each in release.targets)
    return (
        release.name,
        str(release.version),
        ", ".join(models),
        ", ".join(each.name for each in release.targets),
        f"{release.moved_at.astimezone():%F %R}",
        str(release.moved_by),
    )


def _move_row(move: "Move") -> tuple[str, ...]:
    return (
        f"{move.version}{' (pruned)' * move.is_pruned}",
        "promoted" if move.action == "promoted" else f"rolled back from {move.replaced}",
        f"{move.moved_at.astimezone():%F %T}",
        str(move.moved_by),
        ", ".join(f"{target} {job}" for target, job in move.jobs.items()),
    )
