"""The client's calls about releases."""

from collections.abc import Iterator
from pathlib import Path

from tunery.client.connection import Connection, job_route, key_header
from tunery.client.gates import Gates
from tunery.client.job_errors import GateError
from tunery.documents import Job, Request
from tunery.documents.manifest import MANIFEST
from tunery.documents.releases import (
    HistoryPage,
    Move,
    Promotion,
    PrunedVersions,
    Reference,
    Release,
    ReleasePage,
    ReleasePruning,
    Rollback,
    check_release_name,
)
from tunery.errors import GATE_FAILED, ConflictError, InputError, quoted, validated


class ReleaseCalls:
    _server: Connection

    def release(self, name: str) -> Release:
        """The current version, or the one in a name such as "fraud@3"."""
        return self._server.call("GET", f"/v1/releases/{Reference.of(name)}", Release)

    def releases(self) -> Iterator[Release]:
        for page in self._server.pages("/v1/releases", ReleasePage, {}):
            yield from page.releases

    def release_history(self, name: str) -> Iterator[Move]:
        """The last move first."""
        for page in self._server.pages(f"{_route(name)}/history", HistoryPage, {}):
            yield from page.moves

    def promote(
        self,
        name: str,
        *jobs: str,
        gates: Gates | None = None,
        drop_others: bool = False,
        if_newer: bool = False,
        idempotency_key: str | None = None,
    ) -> Release:
        """Make the jobs, one for each target, the next version. The server checks the gates."""
        fields = {"jobs": jobs, "gates": gates, "drop_others": drop_others, "if_newer": if_newer}
        try:
            return self._move(name, "promote", validated(Promotion, fields), idempotency_key)
        except ConflictError as error:
            for job_id in jobs if error.code == GATE_FAILED else ():
                job = self._server.call("GET", job_route(job_id), Job)
                if job.failed_gates:
                    raise GateError(job, job.failed_gates) from None
                (gates or Gates()).check(job)
            raise

    def rollback(
        self, name: str, to: int | None = None, *, idempotency_key: str | None = None
    ) -> Release:
        """Return to the version that the current one replaced, or `to` any other."""
        return self._move(name, "rollback", validated(Rollback, {"to": to}), idempotency_key)

    def prune_release(self, name: str, keep: int, *, dry_run: bool = False) -> PrunedVersions:
        """Give up all versions but the current one, and those that `keep` rollbacks reach."""
        body = validated(ReleasePruning, {"keep": keep, "dry_run": dry_run}).model_dump()
        return self._server.call("POST", f"{_route(name)}/prune", PrunedVersions, json=body)

    def delete_release(self, name: str) -> None:
        self._server.delete(_route(name))

    def _move(self, name: str, action: str, wanted: Request, key: str | None) -> Release:
        route, body = f"{_route(name)}/{action}", wanted.model_dump(exclude_none=True)
        return self._server.call("POST", route, Release, json=body, headers=key_header(key))


def folders_of(release: Release, directory: Path, target: str | None) -> dict[str, Path]:
    """Where each job's artifact goes. Several targets get a folder each, as when compiling."""
    wanted = release.targets if target is None else [release.target(target)]
    if not wanted[1:]:
        return {wanted[0].job: directory}
    if (directory / MANIFEST).exists():  # It would stay, and be taken for the new version.
        raise InputError(
            "ambiguous_target",
            f"{directory} holds one artifact, and {release.reference} has several targets: "
            f"{quoted(each.name for each in wanted)}. Name a target, or choose another folder.",
        )
    return {each.job: directory / each.name for each in wanted}


def _route(name: str) -> str:
    return f"/v1/releases/{check_release_name(name)}"
