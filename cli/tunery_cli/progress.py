"""A job's progress on standard error: a bar on a terminal, a line per stage elsewhere."""

import contextlib
import sys
from collections.abc import Callable, Iterator

import click

from tunery.types import Job, TuningOptions

Show = Callable[[Job], None]


def show_progress(options: TuningOptions) -> contextlib.AbstractContextManager[Show]:
    return _bar(options) if sys.stderr.isatty() else contextlib.nullcontext(_lines())


def _lines() -> Show:
    last_stage = None

    def show(job: Job) -> None:
        nonlocal last_stage
        if job.stage != last_stage and not job.finished:
            click.echo(f"{job.stage}...", err=True)
        last_stage = job.stage

    return show


@contextlib.contextmanager
def _bar(options: TuningOptions) -> Iterator[Show]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TimeElapsedColumn

    with Progress(
        SpinnerColumn(),
        "{task.description:<10}",
        BarColumn(),
        "{task.fields[detail]}",
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,  # The kernels being timed share this machine.
    ) as bar:
        row = bar.add_task("queued", total=100, detail="")

        def show(job: Job) -> None:
            tuning = job.tuning
            spent = max(
                tuning.seconds / options.budget_s if options.budget_s else 0,
                tuning.trials / options.trials if options.trials else 0,
            )
            after_tuning = {"comparing": 91, "building": 92, "verifying": 96, "storing": 99}
            detail = f"{tuning.trials} trials, {tuning.kernels} kernels" if tuning.kernels else ""
            percent = after_tuning.get(job.stage, 90 * min(spent, 1))
            bar.update(row, description=job.stage, completed=percent, detail=detail)

        yield show
