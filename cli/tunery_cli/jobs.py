"""`tunery jobs`, `logs` and `cancel`."""

import itertools
import time
from typing import TYPE_CHECKING, Any, get_args

import click

from tunery.constants import JobState
from tunery_cli import options
from tunery_cli.connection import connect
from tunery_cli.tables import print_list, printable
from tunery_common.quantities import in_digits

if TYPE_CHECKING:
    from tunery.documents import Job

_FOLLOWING_S = 0.5
_HEADS = ("ID", "CREATED", "MODEL", "TARGET", "STATE", "LATENCY", "OVER ONNX RUNTIME", "TIMED AT")
_REASONS = {
    "turn": "waits for its turn",
    "no_worker": "no live worker",
    "identical_job": "follows an identical job",
    "command": "waits for its command",
}

_job_id = click.argument("job_id", metavar="JOB")


@click.command()
@click.argument("job_id", metavar="[JOB]", required=False)
@click.option("--state", type=click.Choice(get_args(JobState)), help="Only jobs in this state.")
@click.option("--name", metavar="TEXT", help="Only jobs whose model's name has this in it.")
@click.option("--target", metavar="TEXT", help="Only jobs whose target's name has this in it.")
@click.option("--limit", default=20, type=click.IntRange(1, 10**9), help="The most to list.")
@options.server
@options.as_json
def jobs(job_id: str | None, limit: int, server: str | None, as_json: bool, **wanted: Any) -> None:
    """List jobs, the newest first, or show one."""
    with connect(server) as client:
        if job_id:
            show_job(client.job(job_id), as_json)
        else:
            found = list(itertools.islice(client.jobs(**wanted), limit))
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
        show_job(client.cancel(job_id), as_json)


def show_job(job: "Job", as_json: bool) -> None:
    from tunery_cli.summaries import summary

    notes = [("Warning", warning) for warning in job.warnings]
    notes += [("Gate", f"failed: {failure}") for failure in job.failed_gates]
    notes += [("Error", job.error.message)] if job.error else []
    click.echo(job.model_dump_json(indent=2) if as_json else summary(job, *notes))


def _state(job: "Job") -> str:
    if job.state == "running":
        return job.stage
    if not (waiting := job.waiting):
        return job.state
    place = [f"place {waiting.place}"] if waiting.place else []
    return f"{job.state} ({', '.join([*place, _REASONS.get(waiting.reason, waiting.reason)])})"


def _row(job: "Job") -> tuple[str, ...]:
    return (
        job.id,
        f"{job.created_at.astimezone():%F %R}",
        job.model_name or job.model[:12],
        job.target,
        _state(job),
        f"{in_digits(job.latency_ms)} ms" if job.latency_ms else "-",
        f"{in_digits(job.speed.speedup)}x" if job.speed.speedup else "-",
        job.speed.timed_at(most=1) or "-",
    )
