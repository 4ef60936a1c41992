"""`tunery jobs`, `logs`, `cancel` and `download`."""

import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from tunery.client.job_errors import JobFailedError
from tunery.constants import JobState
from tunery_cli import options
from tunery_cli.connection import connect
from tunery_cli.tables import print_list, printable
from tunery_common.quantities import in_digits

if TYPE_CHECKING:
    from tunery.documents import Job

_FOLLOWING_S = 0.5
_HEADS = ("ID", "CREATED", "MODEL", "TARGET", "STATE", "LATENCY", "OVER ONNX RUNTIME", "TIMED AT")

_job_id = click.argument("job_id", metavar="JOB")


@click.command()
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("--state", type=click.Choice(get_args(JobState)), help="Only jobs in this state.")
@click.option("--limit", default=20, type=click.IntRange(1, 10**9), help="The most to list.")
@options.server
@options.as_json
def jobs(
    job_id: str | None, state: JobState | None, limit: int, server: str | None, as_json: bool
) -> None:
    """List jobs, the newest first, or show one."""
    with connect(server) as client:
        if job_id:
            _show(client.job(job_id), as_json)
        else:
            found = list(itertools.islice(client.jobs(state), limit))
            print_list(found, as_json, _HEADS, _row, "No jobs.")


@click.command()
@_job_id
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@options.server
@click.option("--json", "as_json", is_flag=True, help="Print each line as JSON.")
def logs(job_id: str, follow: bool, server: str | None, as_json: bool) -> None:
    """Show what has happened to a job."""
    shown = 0
    with connect(server) as client:
        while True:
            is_last = not follow or client.job(job_id).finished
            for line in client.logs(job_id)[shown:]:
                plain = f"{line.time.astimezone():%F %T}  {printable(line.message)}"
                click.echo(line.model_dump_json() if as_json else plain)
                shown += 1
            if is_last:
                return
            time.sleep(_FOLLOWING_S)


@click.command()
@_job_id
@options.server
@options.as_json
def cancel(job_id: str, server: str | None, as_json: bool) -> None:
    """Cancel a job. What it has measured is kept."""
    with connect(server) as client:
        _show(client.cancel(job_id), as_json)


@click.command()
@_job_id
@options.output
@click.option(
    "--only", multiple=True, metavar="NAME", help="Only this file, such as bundle.tar.gz."
)
@options.gates
@options.server
@options.as_json
def download(
    job_id: str,
    output: Path,
    only: tuple[str, ...],
    server: str | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Fetch a job's artifact, once the job has ended."""
    from tunery_cli.progress import show_progress

    gates = options.read_gates(limits)
    with connect(server) as client:
        with show_progress() as show:
            job = client.wait(job_id, show.job())
        _show(job, as_json)
        if job.state != "succeeded":
            raise JobFailedError(job)
        gates.check(job)
        with show_progress() as show:
            on_progress = show.transfer("downloading")
            client.download(job.id, output, only=only or None, on_progress=on_progress)


def _show(job: "Job", as_json: bool) -> None:
    from tunery_cli.summaries import summary

    notes = [("Warning", warning) for warning in job.warnings]
    notes += [("Error", job.error.message)] if job.error else []
    click.echo(job.model_dump_json(indent=2) if as_json else summary(job, *notes))


def _row(job: "Job") -> tuple[str, ...]:
    return (
        job.id,
        f"{job.created_at.astimezone():%F %R}",
        job.model_name or job.model[:12],
        job.target,
        job.stage if job.state == "running" else job.state,
        f"{in_digits(job.latency_ms)} ms" if job.latency_ms else "-",
        f"{in_digits(job.speed.speedup)}x" if job.speed.speedup else "-",
        job.speed.timed_at(most=1) or "-",
    )
