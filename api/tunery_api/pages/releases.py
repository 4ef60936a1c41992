"""Releases: their list, each one's history, and the forms that move them."""

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue
from pydantic import ValidationError

from tunery.documents.releases import HistoryRequest, Promotion, ReleasePageRequest, Rollback
from tunery.errors import InputError
from tunery_api import releasing
from tunery_api.context import project, store
from tunery_api.pages.base import blueprint, page_query
from tunery_api.pages.forms import Form
from tunery_api.pages.jobs import show_job


@blueprint.get("/releases")
def list_releases() -> str:
    wanted = page_query(ReleasePageRequest)
    page = store().releases.page(project(), wanted)
    return render_template("releases.html", page=page, wanted=wanted)


@blueprint.get("/releases/<name>")
def show_release(name: str) -> str:
    release, wanted = releasing.read_release(name), page_query(HistoryRequest)
    history = store().releases.history(project(), release.name, wanted)
    return render_template("release.html", release=release, history=history, wanted=wanted)


@blueprint.post("/releases/<name>/rollback")
def roll_back(name: str) -> ResponseReturnValue:
    """The form names the version, so a double click goes back only once."""
    try:
        wanted = Rollback.model_validate({"to": request.form.get("to", "")})
    except ValidationError as error:
        raise InputError("invalid_request", "The form names no version to return to.") from error
    releasing.roll_back(name, wanted)
    return redirect(url_for(".show_release", name=name), 303)


@blueprint.post("/jobs/<job_id>/promote")
def promote(job_id: str) -> ResponseReturnValue:
    form = Form(request.form)
    if not (name := form.text("release")):
        form.refuse("release", "Give the release a name, such as fraud.")
    with form.checking("release"):
        releasing.promote(name, Promotion(jobs=[job_id]))
        return redirect(url_for(".show_release", name=name), 303)
    return show_job(job_id, form), 422
