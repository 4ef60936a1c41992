"""Releases: their list, each one's history, and the forms that move them."""

from collections.abc import Mapping
from typing import Any

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tunery.documents import JobGates
from tunery.documents.releases import (
    HistoryRequest,
    Promotion,
    ReleasePageRequest,
    Rollback,
    check_release_name,
)
from tunery.errors import InputError, validated
from tunery_api import releasing
from tunery_api.context import project, store
from tunery_api.pages.base import blueprint, page_query
from tunery_api.pages.jobs import show_job
from tunery_common import quantities

_GATES = {
    "max_latency_ms": ("The highest latency", quantities.milliseconds),
    "min_speedup": ("The lowest speed-up", quantities.ratio),
}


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
    releasing.roll_back(name, validated(Rollback, {"to": request.form.get("to", "")}))
    return redirect(url_for(".show_release", name=name), 303)


@blueprint.post("/jobs/<job_id>/promote")
def promote(job_id: str) -> ResponseReturnValue:
    name = request.form.get("release", "").strip()
    try:
        releasing.promote(name, Promotion(jobs=[job_id]))
    except InputError as error:
        return show_job(job_id, name, error.message), 422
    return redirect(url_for(".show_release", name=name), 303)


def release_fields(form: Mapping[str, str]) -> dict[str, Any]:
    """Those of a `JobRequest`, from a job's form."""
    limits: dict[str, Any] = {"require_verified": "require_verified" in form}
    for field, (label, read) in _GATES.items():
        if text := form.get(field, "").strip():
            try:
                limits[field] = read(text)
            except ValueError as error:
                raise InputError("invalid_request", f"{error}.") from error
            if not limits[field]:
                raise InputError("invalid_request", f"{label} must be above 0.")
    name = form.get("release", "").strip()
    gates = validated(JobGates, limits)
    return {"gates": gates, "release": check_release_name(name) if name else None}
