"""Lists in aligned columns, or as JSON."""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import click

if TYPE_CHECKING:
    from pydantic import BaseModel

_Item = TypeVar("_Item", bound="BaseModel")


def printable(text: str) -> str:
    """Users' text must not steer the terminal, nor start a line that a CI system obeys."""
    return "".join(sign if sign.isprintable() else ascii(sign)[1:-1] for sign in text)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [list(map(printable, cells)) for cells in (heads, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def print_list(
    items: Sequence[_Item],
    as_json: bool,
    heads: Sequence[str],
    row: Callable[[_Item], Sequence[str]],
    if_empty: str,
) -> None:
    if as_json:
        click.echo(json.dumps([json.loads(item.model_dump_json()) for item in items], indent=2))
    elif items:
        click.echo(table(heads, map(row, items)))
    else:
        click.echo(if_empty, err=True)
