"""Reading and moving releases, for the API and the pages alike."""

from flask import g, url_for

from tunery.documents import Request, check_idempotency_key
from tunery.documents.manifest import BUNDLE
from tunery.documents.releases import Promotion, Reference, Release, Rollback, check_release_name
from tunery_api.context import is_private, project, store
from tunery_api.links import files_of
from tunery_api.submission import request_digest
from tunery_storage.release_moves import Mover


def read_release(text: str) -> Release:
    reference = Reference.of(text)
    return with_urls(store().releases.get(project(), reference), reference.version)


def promote(name: str, wanted: Promotion, idempotency_key: str | None = None) -> Release:
    check_release_name(name)
    for job_id in wanted.jobs:
        if (job := store().jobs.get(project(), job_id)).artifacts:
            files_of(job)  # It raises if one is damaged.
    mover = _mover(wanted, idempotency_key)
    return with_urls(store().releases.promote(project(), name, wanted, mover))


def roll_back(name: str, wanted: Rollback, idempotency_key: str | None = None) -> Release:
    mover = _mover(wanted, idempotency_key)
    return with_urls(store().releases.roll_back(project(), name, wanted, mover))


def with_urls(release: Release, version: int | None = None) -> Release:
    """With no `version`, they follow the release as it moves."""
    for target in release.targets:
        place = {"name": str(Reference(release.name, version)), "target": target.name}
        if BUNDLE in target.files and not is_private():
            target.url = url_for("releases.download", **place, file=BUNDLE, _external=True)
    return release


def _mover(wanted: Request, idempotency_key: str | None) -> Mover:
    mover = Mover(moved_by=g.caller.actor)
    if idempotency_key is not None:
        mover.idempotency_key = check_idempotency_key(idempotency_key)
        mover.request_digest = request_digest(wanted)
    return mover
