"""Releases as clients see them. `release_moves` has the rules by which they move."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from sqlalchemy import Connection, Row, delete, exists, select, tuple_

from tunery.documents.releases import (
    HistoryPage,
    HistoryRequest,
    Move,
    Promotion,
    PrunedVersions,
    Reference,
    Release,
    ReleasePage,
    ReleasePageRequest,
    ReleasePruning,
    ReleaseTarget,
    Rollback,
)
from tunery.errors import ConflictError
from tunery_storage.database import Database
from tunery_storage.job_rows import JobRow
from tunery_storage.release_moves import (
    LockedRelease,
    Mover,
    release_not_found,
    version_not_found,
)
from tunery_storage.tables import jobs, release_jobs, release_moves, releases

_move, _kept = release_moves.c, release_jobs.c


class Releases:
    def __init__(self, database: Database) -> None:
        self._database = database

    def get(self, project: str, reference: Reference) -> Release:
        with self._database.transaction() as connection:
            return _read(connection, project, reference)

    def page(self, project: str, request: ReleasePageRequest) -> ReleasePage:
        query = select(releases).filter_by(project=project).order_by(releases.c.name)
        query = query.where(releases.c.name > request.after) if request.after else query
        with self._database.transaction() as connection:
            rows = connection.execute(query.limit(request.limit + 1)).all()
            shown = rows[: request.limit]
            found = _read_versions(connection, project, [(row, row.version) for row in shown])
        return ReleasePage(releases=found, next=shown[-1].name if rows[request.limit :] else None)

    def history(self, project: str, name: str, request: HistoryRequest) -> HistoryPage:
        is_kept = exists().where(*(_kept[n] == _move[n] for n in ("project", "release", "version")))
        query = select(release_moves, (~is_kept).label("is_pruned")).order_by(_move.number.desc())
        query = query.where(_move.project == project, _move.release == name)
        query = query.where(_move.number < int(request.after)) if request.after else query
        with self._database.transaction() as connection:
            rows = connection.execute(query.limit(request.limit + 1)).mappings().all()
        if not rows and not request.after:
            raise release_not_found(name)
        moves = [Move.model_validate(row) for row in rows[: request.limit]]
        return HistoryPage(moves=moves, next=str(moves[-1].number) if rows[len(moves) :] else None)

    def of_job(self, project: str, job_id: str) -> list[Reference]:
        """The versions that keep it, the last of each release first."""
        query = select(_kept.release, _kept.version).filter_by(project=project, job=job_id)
        with self._database.transaction() as connection:
            rows = connection.execute(query.order_by(_kept.release, _kept.version.desc()))
            return [Reference(*row) for row in rows]

    def promote(self, project: str, name: str, wanted: Promotion, mover: Mover) -> Release:
        return self._move(project, name, mover, lambda release: release.promote(wanted, mover))

    def roll_back(self, project: str, name: str, wanted: Rollback, mover: Mover) -> Release:
        return self._move(project, name, mover, lambda release: release.roll_back(wanted.to, mover))

    def prune(self, project: str, name: str, wanted: ReleasePruning) -> PrunedVersions:
        """Their jobs are then like any others, and their moves stay in the history."""
        with self._database.transaction() as connection:
            release = LockedRelease(connection, project, name)
            kept = [release.current]
            while len(kept) <= wanted.keep and (earlier := release.before(kept[-1])):
                kept.append(earlier)
            removed = sorted(set(release.kept()) - set(kept))
            if not wanted.dry_run:
                rows = delete(release_jobs).filter_by(**release.place)
                connection.execute(rows.where(_kept.version.in_(removed)))
        return PrunedVersions(removed=removed, kept=sorted(kept))

    def delete(self, project: str, name: str) -> None:
        with self._database.transaction() as connection:
            release = LockedRelease(connection, project, name)
            if [release.current] != release.kept():
                message = f"{name!r} has versions that a rollback can return to. Prune them first."
                raise ConflictError("in_use", message)
            for table in (release_jobs, release_moves):
                connection.execute(delete(table).filter_by(**release.place))
            connection.execute(delete(releases).filter_by(project=project, name=name))

    def _move(
        self, project: str, name: str, mover: Mover, move: Callable[[LockedRelease], int]
    ) -> Release:
        with self._database.transaction() as connection:
            release = LockedRelease(connection, project, name)
            version = release.moved_to_by(mover) or move(release)
            return _read(connection, project, Reference(name, version))


def _read(connection: Connection, project: str, reference: Reference) -> Release:
    name = reference.name
    row = connection.execute(select(releases).filter_by(project=project, name=name)).first()
    if row is None:
        raise release_not_found(name)
    version = row.version if reference.version is None else reference.version
    if not (found := _read_versions(connection, project, [(row, version)])):
        raise version_not_found(name, version, row.last_version)
    return found[0]


def _read_versions(
    connection: Connection, project: str, wanted: Sequence[tuple[Row[Any], int]]
) -> list[Release]:
    """Of each release's row, one version. One that has been pruned or deleted is left out."""
    keys = [(row.name, version) for row, version in wanted]
    replaced_is_kept = exists().where(
        _kept.project == project, _kept.release == _move.release, _kept.version == _move.replaced
    )
    moves = select(release_moves, replaced_is_kept.label("replaced_is_kept")).order_by(_move.number)
    moves = moves.where(_move.project == project, tuple_(_move.release, _move.version).in_(keys))
    last_moves, previous = {}, {}
    for move in connection.execute(moves):
        last_moves[move.release] = move
        if move.action == "promoted" and move.replaced_is_kept:
            previous[move.release] = move.replaced
    held = select(_kept.release, _kept.target, jobs).join(jobs, jobs.c.id == _kept.job)
    held = held.where(_kept.project == project, tuple_(_kept.release, _kept.version).in_(keys))
    targets = defaultdict[str, list[ReleaseTarget]](list)
    for each in connection.execute(held.order_by(_kept.target)):
        targets[each.release].append(_target(each.target, JobRow.model_validate(each)))
    return [
        Release(
            name=row.name,
            version=version,
            current=row.version,
            previous=previous.get(row.name),
            targets=targets[row.name],
            moved_at=last_moves[row.name].moved_at,
            moved_by=last_moves[row.name].moved_by,
        )
        for row, version in wanted
        if row.name in last_moves and row.name in targets
    ]


def _target(name: str, job: JobRow) -> ReleaseTarget:
    return ReleaseTarget(
        name=name,
        hardware=job.target,
        job=job.id,
        model=job.request.model,
        model_name=job.model_name,
        latency_ms=job.latency_ms,
        files=list(job.artifacts or ()),
    )
