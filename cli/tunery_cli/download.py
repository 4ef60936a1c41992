"""`tunery download`: the artifact of a job, or those of a release."""

import signal
from pathlib import Path
from typing import Any

import click

from tunery.client.job_errors import JobFailedError
from tunery_cli import options
from tunery_cli.connection import connect
from tunery_cli.jobs import show_job
from tunery_cli.releases import show_release


@click.command()
@click.argument("source", metavar="JOB | RELEASE[@VERSION]")
@options.output
@click.option(
    "--only", multiple=True, metavar="NAME", help="Only this file, such as bundle.tar.gz."
)
@click.option(
    "--target", metavar="NAME", help="Only this target of a release. [default: a folder for each]"
)
@options.gates
@options.server
@options.as_json
def download(
    source: str,
    output: Path,
    only: tuple[str, ...],
    target: str | None,
    server: str | None,
    as_json: bool,
    **limits: Any,
) -> None:
    """Fetch a job's artifact once the job has ended, or a release's, as in fraud or fraud@3."""
    from tunery.client.releases import folders_of
    from tunery.documents.releases import is_job_id
    from tunery_cli.progress import show_progress
    from tunery_cli.summaries import labelled

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gates = options.read_gates(limits)
    if is_job_id(source) and target is not None:
        raise click.UsageError("A job has one target. --target is for a release.")
    with connect(server) as client:
        if is_job_id(source):
            with show_progress() as show:
                job = client.wait(source, show.job())
            show_job(job, as_json)
            if job.state != "succeeded":
                raise JobFailedError(job)
            folders = {job.id: output}
        else:
            release = client.release(source)  # Once, so that all targets are of one version.
            folders = folders_of(release, output, target)
            show_release(release, as_json)
        for job_id in folders if gates else ():
            gates.check(client.job(job_id))
        with show_progress() as show:
            for job_id, folder in folders.items():
                client.download(job_id, folder, only or None, show.transfer("downloading"))
    if not as_json:
        click.echo(labelled(("Artifact", str(folder)) for folder in folders.values()))
