"""The lists of jobs, of targets with their devices, and of records."""

from typing import get_args

from flask import render_template

from tunery.constants import JobState
from tunery.documents import JobPageRequest
from tunery.documents.records import RecordPageRequest
from tunery_api.context import dispatcher, project, store
from tunery_api.pages.base import blueprint, page_query
from tunery_api.targets import list_targets
from tunery_storage.tables import POOL


@blueprint.get("/jobs")
def list_jobs() -> str:
    wanted = page_query(JobPageRequest)
    page = store().jobs.page(project(), wanted)
    return render_template("jobs.html", page=page, wanted=wanted, states=get_args(JobState))


@blueprint.get("/targets")
def show_targets() -> str:
    found = list_targets(dispatcher().worker_statuses(), store().settings.targets)
    return render_template("targets.html", targets=found)


@blueprint.get("/records")
def list_records() -> str:
    wanted = page_query(RecordPageRequest)
    page = store().record_admin.page(POOL if wanted.pool else project(), wanted)
    return render_template("records.html", page=page, wanted=wanted)
