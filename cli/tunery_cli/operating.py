"""`tunery tokens` and `tunery gc`. They use the service's own settings, and no route."""

import contextlib
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, get_args

import click

from tunery_cli import options
from tunery_cli.tables import print_list
from tunery_common.quantities import in_bytes
from tunery_common.roles import DEFAULT_PROJECT, Role

if TYPE_CHECKING:
    from tunery_storage.tokens import Token, Tokens


@click.group()
def tokens() -> None:
    """Create, list and revoke API tokens."""


@tokens.command()
@click.option("--project", default=DEFAULT_PROJECT, help="The only one that it can see.")
@click.option("--role", default="writer", type=click.Choice(get_args(Role)))
@click.option("--name", default="", help="A note of who holds it.")
@options.as_json
def create(project: str, role: str, name: str, as_json: bool) -> None:
    """Print a new token. From the first one on, the service asks for tokens."""
    with _tokens() as stored:
        token, secret = stored.create(project, role, name)
    if as_json:
        click.echo(json.dumps(token.model_dump(mode="json") | {"token": secret}, indent=2))
    else:
        click.echo(f"Token {token.id}: {role} of {project}. It is shown only this once.", err=True)
        click.echo(secret)


@tokens.command("list")
@options.as_json
def list_command(as_json: bool) -> None:
    """Show every token, without its secret."""
    with _tokens() as stored:
        found = stored.listed()
    heads = ("ID", "PROJECT", "ROLE", "CREATED", "REVOKED", "NAME")
    print_list(found, as_json, heads, _row, "No tokens.")


def _row(token: "Token") -> tuple[str, ...]:
    revoked = f"{token.revoked_at:%F}" if token.revoked_at else "-"
    return token.id, token.project, token.role, f"{token.created_at:%F}", revoked, token.name


@tokens.command()
@click.argument("token_id", metavar="ID")
def revoke(token_id: str) -> None:
    """End a token at once. ID may also be the token itself."""
    with _tokens() as stored:
        click.echo(f"Token {stored.revoke(token_id).id} is revoked.")


@click.command()
@click.option(
    "--older-than",
    "retention_s",
    callback=options.duration,
    help="Also delete the jobs that ended, and the uploads last used, so long ago, as in 30d. "
    "A release keeps its jobs. [default: TUNERY_RETENTION_S]",
)
@click.option("--dry-run", is_flag=True, help="Count, and remove nothing.")
@options.as_json
def gc(retention_s: float | None, dry_run: bool, as_json: bool) -> None:
    """Remove at once the stored files that no job or upload has.

    It is safe beside a running service, which does the same within a day, but not beside a backup.
    """
    from tunery_common.settings import Settings
    from tunery_storage.garbage import collect_garbage
    from tunery_storage.store import Store

    store = Store(Settings.from_environment())
    with contextlib.closing(store.database):
        retention_s = store.settings.retention_s if retention_s is None else retention_s
        done = collect_garbage(store, retention_s, dry_run)
    summary = (
        f"{'Would remove' if dry_run else 'Removed'} {done.jobs} jobs, {done.uploads} uploads "
        f"and {done.blobs} files ({in_bytes(done.bytes)})."
    )
    click.echo(done.model_dump_json(indent=2) if as_json else summary)


@contextlib.contextmanager
def _tokens() -> Iterator["Tokens"]:
    """With the database alone: the blobs that this machine's settings name may be another's."""
    from tunery_common.settings import Settings
    from tunery_storage.store import open_database
    from tunery_storage.tokens import Tokens

    with contextlib.closing(open_database(Settings.from_environment())) as database:
        yield Tokens(database)
