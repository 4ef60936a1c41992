"""The options of `tunery compile` that fill a job's `tuning`."""

from typing import Any, get_args

import click

from tunery.constants import OPTION_HELP, LossType, TuningDefaults
from tunery_cli import options


def _names(_context: click.Context, _option: click.Parameter, items: tuple[str, ...]) -> Any:
    return [name for item in items for name in item.split(",")] or None


def _option(flags: str, kind: Any, explanation: str = "") -> Any:
    name = flags.split("/")[0].removeprefix("--").replace("-", "_")
    default = getattr(TuningDefaults, name, None)
    return click.option(flags, type=kind, default=default, help=explanation or OPTION_HELP[name])


tuning_options = options.together(
    click.option(
        "--budget",
        "budget_s",
        callback=options.duration,
        help="The most wall time for tuning, as 90s, 5m or 1h. By default it stops when little is "
        "left to gain.",
    ),
    _option("--trials", click.IntRange(0)),
    _option("--tuner", str, "xgb, ga, random, gridsearch, metaschedule, or an installed one."),
    _option("--loss-type", click.Choice(get_args(LossType)), "The loss of xgb's cost model."),
    _option("--early-stopping", int),
    click.option(
        "--ops",
        multiple=True,
        callback=_names,
        metavar="conv,dense",
        help="Tune only these operators.",
    ),
    _option("--seed", int),
    _option("--number", int),
    _option("--repeat", int),
    _option("--min-repeat-ms", float),
    click.option(
        "--timeout",
        callback=options.duration,
        help="The longest to build, and to time, one candidate.",
    ),
    _option("--enable-cpu-cache-flush/--disable-cpu-cache-flush", bool),
)
