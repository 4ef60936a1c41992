"""Reads option values as people type them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from tunery.constants import OPTION_HELP
from tunery.errors import InputError, quoted, validated
from tunery_common import quantities

if TYPE_CHECKING:
    from tunery.client.gates import Gates
    from tunery.documents import JobRequest, Model

UNNAMED = ""  # Stands for the model's only input.

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)

Decorator = Callable[[Any], Any]
_Value = TypeVar("_Value")

files = click.argument("files", nargs=-1, required=True, type=FILE, metavar="FILE...")
output = click.option("-o", "--output", required=True, type=FOLDER, help="Where the artifact goes.")
server = click.option("--server", envvar="TUNERY_SERVER", help="Use this server, not TUNERY_HOME.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def together(*decorators: Decorator) -> Decorator:
    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _quantity(read: Callable[[str], float]) -> Callable[..., float | None]:
    def callback(
        _context: click.Context, _option: click.Parameter, text: str | None
    ) -> float | None:
        try:
            return None if text is None else read(text)
        except ValueError as error:
            raise click.BadParameter(f"{error}.") from error

    return callback


duration = _quantity(quantities.seconds)
share = _quantity(quantities.share)

speed_gates = together(
    click.option(
        "--max-latency",
        "max_latency_ms",
        callback=_quantity(quantities.milliseconds),
        metavar="30ms",
        help="Exit with 3 if a call takes longer.",
    ),
    click.option(
        "--min-speedup",
        callback=_quantity(quantities.ratio),
        metavar="1.2",
        help="Exit with 3 unless it is so many times as fast as ONNX Runtime.",
    ),
)
gates = together(
    speed_gates,
    click.option(
        "--require-verified", is_flag=True, help="Exit with 3 unless it has passed on its target."
    ),
)


def read_gates(fields: dict[str, Any]) -> "Gates":
    """It takes theirs out of `fields`."""
    from tunery.client.gates import Gates

    return validated(Gates, {n: fields.pop(n) for n in Gates.model_fields if n in fields})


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
) -> list[dict[str, list[int | str]]]:
    try:
        return quantities.shape_sets(_grouped(option, items))
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from error


signature = together(
    click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=shapes,
        metavar="NAME=1,3,224,224",
        help="An input's sizes. A number fixes one, ? leaves it open, and 16..512 bounds it. "
        "A sole input needs no NAME=. Repeat an input for each further set of shapes.",
    ),
    click.option("--open", is_flag=True, help=OPTION_HELP["open"]),
    click.option(
        "--dtype",
        "dtypes",
        multiple=True,
        callback=by_name,
        metavar="NAME=float32",
        help="The type of an MXNet input [default: float32]. For ONNX, the type it must have.",
    ),
)


def name_sole_input(request: "JobRequest", model: "Model") -> "JobRequest":
    """For the values of `signature` that came with no NAME=."""
    names = [spec.name for spec in model.inputs]

    def named(values: dict[str, _Value], option: str) -> dict[str, _Value]:
        if UNNAMED in values and len(names) != 1:
            raise InputError(
                "unknown_input",
                f"The model's inputs are {quoted(names)}. Say which is meant: {option} NAME=...",
            )
        return {names[0]: values[UNNAMED]} if UNNAMED in values else values

    assert isinstance(request.shapes, list) and request.dtypes is not None
    sets = [named(each, "--shape") for each in request.shapes]
    return request.model_copy(update={"shapes": sets, "dtypes": named(request.dtypes, "--dtype")})


def listening(port: int) -> Decorator:
    return together(
        click.option("--host", default="127.0.0.1", help="The address to listen on."),
        click.option(
            "--port", default=port, type=click.IntRange(0, 65535), help="0 picks a free one."
        ),
    )
