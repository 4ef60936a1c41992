"""Listing, reading and deleting uploads. Each kind has the same three routes."""

from typing import Any

from apiflask import APIBlueprint
from pydantic import BaseModel

from tunery.documents import (
    Calibration,
    CalibrationPage,
    Model,
    ModelPage,
    Page,
    PageRequest,
    Pin,
    PinPage,
    Samples,
    SamplesPage,
)
from tunery_api.context import project, store
from tunery_storage.uploads import Uploads

blueprint = APIBlueprint("stored", __name__, url_prefix="/v1")


def _add_routes(name: str, kind: type[BaseModel], page: type[Page]) -> None:
    def uploads() -> Uploads[Any]:
        return getattr(store(), name)

    @blueprint.get(f"/{name}", endpoint=f"list_{name}")
    @blueprint.input(PageRequest, location="query", arg_name="wanted")
    @blueprint.output(page)
    @blueprint.doc(summary=f"List the project's {name}.")
    def list_page(wanted: PageRequest) -> Page:
        documents, following = uploads().page(project(), wanted)
        return page(next=following, **{name: documents})

    @blueprint.get(f"/{name}/<upload_id>", endpoint=f"read_{name}")
    @blueprint.output(kind)
    @blueprint.doc(summary="Read what its upload answered.")
    def read(upload_id: str) -> BaseModel:
        return uploads().get(project(), upload_id).document

    @blueprint.delete(f"/{name}/<upload_id>", endpoint=f"delete_{name}")
    @blueprint.output({}, status_code=204)
    @blueprint.doc(summary="Delete it, unless an unfinished job needs it.")
    def delete(upload_id: str) -> str:
        uploads().delete(project(), upload_id)
        return ""


_add_routes("models", Model, ModelPage)
_add_routes("samples", Samples, SamplesPage)
_add_routes("calibrations", Calibration, CalibrationPage)
_add_routes("pins", Pin, PinPage)
