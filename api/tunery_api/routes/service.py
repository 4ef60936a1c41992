"""The service's targets, health and metrics."""

from typing import Any, Literal

from apiflask import APIBlueprint
from flask import Response, current_app
from pydantic import BaseModel

from tunery.documents import TargetList
from tunery_api.access import needs
from tunery_api.context import dispatcher, store
from tunery_api.metrics import MEDIA_TYPE, exposition
from tunery_api.probes import Probes
from tunery_api.problems import StatusError
from tunery_api.targets import list_targets

blueprint = APIBlueprint("service", __name__)

_TEXT: Any = {200: {"description": "Metrics.", "content": {"text/plain": {}}}}


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(Health):
    checked: list[str]


@blueprint.get("/v1/targets")
@blueprint.output(TargetList)
def read_targets() -> TargetList:
    """List the targets that a job can name, with the state of their devices."""
    return TargetList(
        targets=list_targets(dispatcher().worker_statuses(), store().settings.targets)
    )


@blueprint.get("/healthz")
@blueprint.output(Health)
@needs(None)
def read_health() -> Health:
    """Say that the API process answers."""
    return Health()


@blueprint.get("/readyz")
@blueprint.output(Readiness)
@needs(None)
def read_readiness() -> Readiness:
    """Check the database, the blob store, the broker and the disk."""
    checks = {
        "database": store().database.check,
        "storage": store().blobs.check,
        "broker": dispatcher().check,
        "disk": store().check_room,
    }
    probes = current_app.extensions.setdefault("tunery.probes", Probes())
    if failed := probes.failures(checks):
        detail = f"Not ready: {', '.join(failed)}. The log says why."
        raise StatusError(503, next(iter(failed.values())), detail)
    return Readiness(checked=list(checks))


@blueprint.get("/metrics")
@blueprint.doc(responses=_TEXT)
@needs("metrics")
def read_metrics() -> Response:
    """Give the metrics, in Prometheus's text format."""
    return Response(exposition(store()), content_type=MEDIA_TYPE)
