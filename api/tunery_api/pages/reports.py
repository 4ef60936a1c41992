"""A job's report as a page: its own file, with a link to the job that it was opened from."""

import re
from datetime import UTC, datetime

from flask import Response, render_template

from tunery.documents.manifest import REPORT
from tunery.scratch import scratch_folder
from tunery_api.context import project, store
from tunery_api.links import file_of
from tunery_api.pages.base import blueprint
from tunery_storage.job_rows import JobRow

# A report holds names from a model, so it gets no origin and runs nothing.
_POLICY = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_JOB = re.compile(r'<span id="job" data-id="(\w*)">.*?</span>', re.DOTALL)


@blueprint.get("/jobs/<job_id>/report")
def show_report(job_id: str) -> Response:
    job = store().jobs.get(project(), job_id)
    with scratch_folder(store().settings.scratch, "report-") as folder:
        store().files.get(file_of(job, REPORT), folder / REPORT)
        page = _linked((folder / REPORT).read_text("utf-8", "replace"), job)
    return Response(page, mimetype="text/html", headers={"Content-Security-Policy": _POLICY})


def _linked(page: str, job: JobRow) -> str:
    """The file's own link is to the job that built it, at the address that its submitter used."""
    if own := _JOB.search(page):
        link = render_template("report_link.html", job=job, builder=own[1])
        return page[: own.start()] + link + page[own.end() :]
    # That of an earlier release has no date either.
    ended = datetime.fromtimestamp(job.finished_at or job.created_at, UTC)
    link = render_template("report_link.html", job=job, ended=ended)
    return page.replace("</h1>", f'</h1>\n<p class="quiet">{link}</p>', 1)
