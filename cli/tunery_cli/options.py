"""Reads option values as people type them."""

import contextlib
import re
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from tunery import quantities
from tunery.errors import InputError

UNNAMED = ""  # Stands for the model's only input.

Decorator = Callable[[Any], Any]

server = click.option("--server", envvar="TUNERY_SERVER", help="Use this server, not TUNERY_HOME.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def duration(_context: click.Context, _option: click.Parameter, text: str | None) -> float | None:
    if text is None:
        return None
    try:
        return quantities.seconds(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error


def _grouped(option: click.Parameter, items: Sequence[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for item in items:
        name, _, value = item.rpartition("=")  # A tensor's name may hold "=" itself.
        values.setdefault(name, []).append(value)
    if UNNAMED in values and len(values) > 1:
        problem = f"{values[UNNAMED][0]!r} names no input. Write it as {option.metavar}."
        raise click.BadParameter(problem)
    return values


def by_name(
    _context: click.Context, option: click.Parameter, items: Sequence[str]
) -> dict[str, str]:
    values = _grouped(option, items)
    if repeated := [name for name, given in values.items() if given[1:]]:
        raise click.BadParameter(f"input {repeated[0]!r} is given twice.")
    return {name: value for name, (value,) in values.items()}


def shapes(
    _context: click.Context, option: click.Parameter, items: Sequence[str]
) -> list[dict[str, list[int]]]:
    """An input's first shape is in the first set, and so on. A sole shape is in all sets."""
    values = _grouped(option, items)
    count = max(map(len, values.values()), default=1)
    if uneven := [name for name, given in values.items() if len(given) not in (1, count)]:
        raise click.BadParameter(f"give input {uneven[0]!r} one shape, or {count} like the others.")
    return [
        {name: _dimensions(given[n % len(given)]) for name, given in values.items()}
        for n in range(count)
    ]


def _dimensions(text: str) -> list[int]:
    bare = text.strip("[]() ").removesuffix(",")
    sizes = re.split(r"\s*[,xX*\u00d7]\s*|\s+", bare) if bare else []
    if not all(size.isdecimal() and len(size) < 20 and int(size) > 0 for size in sizes):
        raise click.BadParameter(f"{text!r} is no shape. Give sizes above 0, as in 1,3,224,224.")
    return [int(size) for size in sizes]


def listening(port: int) -> Decorator:
    return together(
        click.option("--host", default="127.0.0.1", help="The address to listen on."),
        click.option(
            "--port", default=port, type=click.IntRange(0, 65535), help="0 picks a free one."
        ),
    )


def stop_signals() -> threading.Event:
    """SIGINT and SIGTERM set it."""
    stop = threading.Event()
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, lambda *_: stop.set())
    return stop


@contextlib.contextmanager
def writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError("unwritable_output", f"Cannot write {path}: {error.strerror}.") from error
