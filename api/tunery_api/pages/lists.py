"""The lists of models, of jobs, of targets with their devices, and of records."""

from typing import get_args

from flask import render_template
from pydantic import Field

from tunery.constants import JobState
from tunery.documents import JobPageRequest, PageRequest
from tunery.documents.records import RecordPageRequest
from tunery.documents.uploads import LONGEST_NAME
from tunery_api.context import dispatcher, project, store
from tunery_api.pages.base import blueprint, page_query
from tunery_api.pages.layer_words import OPERATORS, describe_layer
from tunery_api.targets import list_targets
from tunery_api.waiting import with_waiting
from tunery_storage.model_overviews import ModelOverview
from tunery_storage.tables import POOL

_JOBS_OF_A_MODEL, _NAMESAKES = 3, 5


class ModelSearch(PageRequest):
    name: str | None = Field(default=None, max_length=LONGEST_NAME)


@blueprint.get("/models")
def list_models() -> str:
    wanted = page_query(ModelSearch)
    found, following = store().models.overviews(project(), wanted, _JOBS_OF_A_MODEL, wanted.name)
    return render_template("models.html", models=found, page={"next": following}, wanted=wanted)


@blueprint.get("/jobs")
def list_jobs() -> str:
    wanted = page_query(JobPageRequest)
    page, models = store().jobs.page(project(), wanted), store().models
    model = models.find(project(), wanted.model) if wanted.model else None
    namesakes: list[ModelOverview] = []
    if wanted.name and not page.jobs:  # Its jobs may have run under another of its names.
        namesakes, _ = models.overviews(project(), PageRequest(limit=_NAMESAKES), 0, wanted.name)
    return render_template(
        "jobs.html",
        page=page,
        jobs=with_waiting(page.jobs),
        wanted=wanted,
        model=model and model.document,
        namesakes=namesakes,
        states=get_args(JobState),
        targets=list_targets(
            dispatcher().worker_statuses(), store().settings.targets, surveying=False
        ),
    )


@blueprint.get("/targets")
def show_targets() -> str:
    found = list_targets(dispatcher().worker_statuses(), store().settings.targets)
    return render_template("targets.html", targets=found)


@blueprint.get("/records")
def list_records() -> str:
    wanted = page_query(RecordPageRequest)
    page = store().record_admin.page(POOL if wanted.pool else project(), wanted)
    return render_template(
        "records.html", page=page, wanted=wanted, operators=OPERATORS, describe=describe_layer
    )
