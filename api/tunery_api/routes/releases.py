"""Releases: their versions, their history, and the stable URLs of their files."""

from apiflask import APIBlueprint
from flask import redirect, request
from werkzeug import Response

from tunery.documents.releases import (
    HistoryPage,
    HistoryRequest,
    Promotion,
    PrunedVersions,
    Release,
    ReleasePage,
    ReleasePageRequest,
    ReleasePruning,
    Rollback,
)
from tunery_api import releasing
from tunery_api.context import project, store, webhook_sender
from tunery_api.links import file_of, linked

blueprint = APIBlueprint("releases", __name__, url_prefix="/v1/releases")


@blueprint.get("")
@blueprint.input(ReleasePageRequest, location="query", arg_name="wanted")
@blueprint.output(ReleasePage)
def list_releases(wanted: ReleasePageRequest) -> ReleasePage:
    """List the project's releases, each at its current version."""
    page = store().releases.page(project(), wanted)
    return ReleasePage(releases=list(map(releasing.with_urls, page.releases)), next=page.next)


@blueprint.get("/<name>")
@blueprint.output(Release)
def read_release(name: str) -> Release:
    """Read the current version, or the one in a name such as `fraud@3`."""
    return releasing.read_release(name)


@blueprint.get("/<name>/history")
@blueprint.input(HistoryRequest, location="query", arg_name="wanted")
@blueprint.output(HistoryPage)
def read_history(name: str, wanted: HistoryRequest) -> HistoryPage:
    """List who has moved a release, and when."""
    return store().releases.history(project(), name, wanted)


@blueprint.get("/<name>/targets/<target>/<file>")
def download(name: str, target: str, file: str) -> Response:
    """Fetch a file, such as `bundle.tar.gz`, of the current version or of one such as `fraud@3`."""
    job = store().jobs.get(project(), releasing.read_release(name).target(target).job)
    response = redirect(linked(file, file_of(job, file)).url, 303)
    response.cache_control.no_store = True
    return response


@blueprint.post("/<name>/promote")
@blueprint.input(Promotion, arg_name="wanted")
@blueprint.output(Release)
def promote(name: str, wanted: Promotion) -> Release:
    """Make succeeded jobs the next version, if they pass their gates."""
    return releasing.promote(name, wanted, request.headers.get("Idempotency-Key"))


@blueprint.post("/<name>/rollback")
@blueprint.input(Rollback, arg_name="wanted")
@blueprint.output(Release)
def roll_back(name: str, wanted: Rollback) -> Release:
    """Make an earlier version current again."""
    return releasing.roll_back(name, wanted, request.headers.get("Idempotency-Key"))


@blueprint.post("/<name>/prune")
@blueprint.input(ReleasePruning, arg_name="wanted")
@blueprint.output(PrunedVersions)
def prune(name: str, wanted: ReleasePruning) -> PrunedVersions:
    """Give up old versions, so that their jobs can be deleted."""
    return store().releases.prune(project(), name, wanted)


@blueprint.delete("/<name>")
@blueprint.output({}, status_code=204)
def delete_release(name: str) -> str:
    """Delete a release that has only one version left, with its history. Its jobs stay."""
    if sender := webhook_sender():
        sender.enqueue()  # Or its webhooks might go with it.
    store().releases.delete(project(), name)
    return ""
