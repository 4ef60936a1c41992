"""The service's targets, health and metrics."""

from collections.abc import Callable, Mapping
from typing import Any

from apiflask import APIBlueprint
from flask import Response, current_app

from tunery.documents import TargetList
from tunery.documents.health import Health, Readiness
from tunery_api.access import needs
from tunery_api.context import dispatcher, store
from tunery_api.metrics import MEDIA_TYPE, exposition
from tunery_api.probes import Probes
from tunery_api.problems import StatusError
from tunery_api.targets import list_targets

blueprint = APIBlueprint("service", __name__)

_BROKER_TIMEOUT_S = 0.5  # Kubernetes gives a probe 1 s, which a silent broker must not use up.
_TEXT: Any = {200: {"description": "Metrics.", "content": {"text/plain": {}}}}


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
    """Check the database, the blob store and the disk, and give the state of the broker."""
    checks = {
        "database": store().database.check,
        "storage": store().blobs.check,
        "disk": store().check_room,
    }
    failed = _failures(checks)
    is_broker_up = not failed.pop("broker", None)
    if failed:
        detail = f"Not ready: {', '.join(failed)}. The log says why."
        raise StatusError(503, next(iter(failed.values())), detail)
    return Readiness(checked=list(checks), broker="ok" if is_broker_up else "unavailable")


@blueprint.get("/metrics")
@blueprint.doc(responses=_TEXT)
@needs("metrics")
def read_metrics() -> Response:
    """Give the metrics, in Prometheus's text format."""
    times = current_app.extensions["tunery.replica"].request_times
    is_broker_up = not _failures({})
    return Response(exposition(store(), times, is_broker_up), content_type=MEDIA_TYPE)


def _failures(checks: Mapping[str, Callable[[], None]]) -> dict[str, str]:
    """Among these and the broker."""
    probes: Probes = current_app.extensions["tunery.probes"]
    return probes.failures({**checks, "broker": dispatcher().check}, {"broker": _BROKER_TIMEOUT_S})
