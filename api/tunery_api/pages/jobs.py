"""One job: watching it, its report and its files."""

import contextlib

from flask import Response, redirect, render_template, url_for
from flask.typing import ResponseReturnValue

from tunery.digests import FileDigest
from tunery.documents.manifest import REPORT
from tunery.errors import ConflictError
from tunery_api.context import project, store
from tunery_api.links import file_of, linked
from tunery_api.pages.base import blueprint
from tunery_api.waiting import with_waiting
from tunery_common import accuracy_words
from tunery_common.scratch import scratch_folder

# A report holds names from a model, so it gets no origin and runs nothing.
_REPORT_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


@blueprint.get("/jobs/<job_id>")
def show_job(job_id: str, release: str = "", error: str = "") -> str:
    """With the name of a `release` that it could not enter, and why not."""
    row = store().jobs.get(project(), job_id)
    return render_template(
        "job.html",
        job=with_waiting([row.public()])[0],
        log=row.public_log(),
        files=row.artifacts,
        versions=store().releases.of_job(project(), job_id),
        release=release,
        error=error,
        words=accuracy_words,
    )


@blueprint.post("/jobs/<job_id>/cancel")
def cancel_job(job_id: str) -> ResponseReturnValue:
    with contextlib.suppress(ConflictError):  # It has just ended, as its page will say.
        store().jobs.cancel(project(), job_id)
    return redirect(url_for(".show_job", job_id=job_id), 303)


@blueprint.get("/jobs/<job_id>/report")
def show_report(job_id: str) -> Response:
    blob = _file(job_id, REPORT)
    with scratch_folder(store().settings.scratch, "report-") as folder:
        store().files.get(blob, folder / REPORT)
        page = (folder / REPORT).read_bytes()
    return Response(page, mimetype="text/html", headers={"Content-Security-Policy": _REPORT_POLICY})


@blueprint.get("/jobs/<job_id>/files/<name>")
def download(job_id: str, name: str) -> ResponseReturnValue:
    """A new link for each click, so that a page left open still works."""
    return redirect(linked(name, _file(job_id, name)).url, 303)


def _file(job_id: str, name: str) -> FileDigest:
    return file_of(store().jobs.get(project(), job_id), name)
