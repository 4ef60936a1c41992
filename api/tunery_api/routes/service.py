"""The service's targets and its health."""

from typing import Literal

from apiflask import APIBlueprint
from pydantic import BaseModel

from tunery.types import TargetList
from tunery_api.context import dispatcher, store
from tunery_api.targets import list_targets

blueprint = APIBlueprint("service", __name__)


class Health(BaseModel):
    status: Literal["ok"] = "ok"


@blueprint.get("/v1/targets")
@blueprint.output(TargetList)
def read_targets() -> TargetList:
    """List the targets that a job can name, with the state of their devices."""
    return TargetList(targets=list_targets(dispatcher().sightings(), store().settings.targets))


@blueprint.get("/healthz")
@blueprint.output(Health)
def read_health() -> Health:
    """Say that the API process answers."""
    return Health()


@blueprint.get("/readyz")
@blueprint.output(Health)
def read_readiness() -> Health:
    """Check the database, the blob store and the broker."""
    store().database.check()
    store().blobs.check()
    dispatcher().check()
    return Health()
