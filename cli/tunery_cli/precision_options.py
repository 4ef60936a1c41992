"""The options of `tunery compile` that trade accuracy for speed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import click

from tunery.constants import OPTION_HELP, Precision
from tunery_cli import options

precision_options = options.together(
    click.option(
        "--precision",
        default="float32",
        type=click.Choice(get_args(Precision)),
        help=OPTION_HELP["precision"],
    ),
    click.option(
        "--calibration",
        type=click.Path(exists=True, path_type=Path),
        metavar="DIR|ARCHIVE",
        help="Real inputs to calibrate on and to measure the error with: an .npz for each set.",
    ),
    click.option(
        "--max-error", callback=options.share, metavar="0.05", help=OPTION_HELP["max_error"]
    ),
    click.option(
        "--keep-float32",
        multiple=True,
        metavar="NAME",
        help=f"{OPTION_HELP['keep_float32']} Repeat it for more.",
    ),
)


def check_precision_flags(fields: Mapping[str, Any]) -> None:
    from tunery.documents.precision_options import OptionNames, check_precision_options

    flags = OptionNames("--precision", "--calibration", "--max-error", "--keep-float32", "--pin")
    check_precision_options(fields, flags)
