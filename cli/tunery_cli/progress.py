"""Progress on standard error: bars on a terminal, and plain lines elsewhere."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator

import click

from tunery.documents import Job
from tunery.documents.waiting import WaitReason
from tunery_cli.tables import printable
from tunery_common.accuracy_words import describe_progress
from tunery_common.quantities import in_bytes

# It takes a row's name, its stage, the share that is done and a detail. While a job waits, there
# is no share, and the detail says why.
_Draw = Callable[[str, str, float | None, str], None]

_LINE_EVERY_S = 10


class Progress:
    def __init__(self, draw: _Draw) -> None:
        self._draw = draw

    def job(self, name: str = "") -> Callable[[Job], None]:
        def show(job: Job) -> None:
            tuning = job.tuning
            detail = f"{tuning.trials} trials, {tuning.kernels} kernels" if tuning.kernels else ""
            detail = describe_progress(job.search) if job.search else detail
            stage = job.state if job.finished else job.stage
            if job.waiting and job.waiting.reason != WaitReason.COMMAND:
                self._draw(name, stage, None, printable(job.waiting.message))
            else:
                self._draw(name, stage, job.progress, detail)

        return show

    def transfer(self, stage: str) -> Callable[[int, int], None]:
        return lambda done, total: self._draw(
            "", stage, done / (total or 1), f"{in_bytes(done)} of {in_bytes(total)}"
        )


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    can_redraw = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    with _bars() if can_redraw else contextlib.nullcontext(_lines()) as draw:
        yield Progress(draw)


def _lines() -> _Draw:
    """One for each stage, and more while it lasts, so that a CI system sees signs of life."""
    last_step, last_time = ("", "", ""), 0.0

    def draw(name: str, stage: str, share: float | None, detail: str) -> None:
        nonlocal last_step, last_time
        step = (name, stage, detail if share is None else "")
        is_new = step != last_step
        if is_new or time.monotonic() > last_time + _LINE_EVERY_S:
            if share is None:
                figures = f": {detail}"
            else:
                figures = "" if is_new else f", {share:.0%}{f' ({detail})' * bool(detail)}"
            click.echo(f"{f'{name}: ' * bool(name)}{stage}{figures}", err=True)
            last_step, last_time = step, time.monotonic()

    return draw


@contextlib.contextmanager
def _bars() -> Iterator[_Draw]:
    from rich import console, progress, table

    with progress.Progress(
        progress.SpinnerColumn(),
        progress.TextColumn("{task.description:<11}", markup=False),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False, table_column=table.Column()),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        refresh_per_second=4,  # The kernels being timed share this machine.
    ) as bars:
        rows = {"": bars.add_task("starting", total=None, detail="")}

        def draw(name: str, stage: str, share: float | None, detail: str) -> None:
            if name not in rows:
                rows[name] = bars.add_task("", detail="")
            bars.update(rows[""], visible=not name)
            description = f"{name} {stage}".strip()
            # A full bar would stop its row's clock for good.
            done = None if share is None else min(share, 0.9999)
            bars.update(rows[name], description=description, total=1, completed=done, detail=detail)

        yield draw
