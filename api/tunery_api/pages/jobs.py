"""One job: watching it, what it was asked for, and its files."""

import contextlib

from flask import redirect, render_template, url_for
from flask.typing import ResponseReturnValue

from tunery.errors import ConflictError, NotFoundError
from tunery_api.context import project, store
from tunery_api.links import file_of, linked
from tunery_api.pages.base import blueprint
from tunery_api.pages.forms import Form
from tunery_api.pages.request_words import has_no_device, request_facts
from tunery_api.waiting import with_waiting
from tunery_common import accuracy_words
from tunery_common.verification_words import verification_facts
from tunery_formats.uploads import MAIN_FILE


@blueprint.get("/jobs/<job_id>")
def show_job(job_id: str, form: Form | None = None) -> str:
    """With the `form` of a promotion that was refused."""
    row = store().jobs.get(project(), job_id)
    model = store().models.find(project(), row.request.model)
    return render_template(
        "job.html",
        job=with_waiting([row.public()])[0],
        has_model=model is not None,
        model_file=model and model.files.get(MAIN_FILE),
        shape_sets=row.shape_sets,
        asked=request_facts(row),
        checked=verification_facts(row.verification),
        has_no_device=has_no_device(row),
        log=row.public_log(),
        files=row.artifacts,
        versions=store().releases.of_job(project(), job_id),
        form=form or Form(),
        words=accuracy_words,
    )


@blueprint.post("/jobs/<job_id>/cancel")
def cancel_job(job_id: str) -> ResponseReturnValue:
    with contextlib.suppress(ConflictError):  # It has just ended, as its page will say.
        store().jobs.cancel(project(), job_id)
    return redirect(url_for(".show_job", job_id=job_id), 303)


@blueprint.get("/jobs/<job_id>/files/<name>")
def download(job_id: str, name: str) -> ResponseReturnValue:
    """A new link for each click, so that a page left open still works."""
    return redirect(linked(name, file_of(store().jobs.get(project(), job_id), name)).url, 303)


@blueprint.get("/files/<sha256>")
def find_file(sha256: str) -> ResponseReturnValue:
    """The way on from an expired link, which names no job."""
    if job_id := sha256.isalnum() and store().jobs.last_with_file(project(), sha256):
        return redirect(url_for(".show_job", job_id=job_id, _anchor="artifact"), 303)
    raise NotFoundError("artifact_not_found", "None of the project's jobs has that file.")
