"""The workers that have registered, with their hardware."""

from dataclasses import dataclass

from pydantic import BaseModel
from sqlalchemy import JSON, Text, cast, delete, insert, literal, select

from tunery.documents import Gpu
from tunery_common.hardware import Hardware
from tunery_storage.database import Database, Now
from tunery_storage.tables import workers

_REMEMBERED_S = 30 * 86400


class Host(BaseModel, frozen=True):
    """What a worker offers: its hardware, the version of its compiler, and its tuners."""

    hardware: Hardware
    compiler: str
    tuners: tuple[str, ...] = ("xgb",)
    gpu: Gpu | None = None
    without_runtime: tuple[str, ...] = ()  # The targets for which it cannot make bundles.

    def builder_for(self, hardware: Hardware) -> str:
        """Hosts for which this is the same make the same artifacts."""
        return self.compiler + " without a runtime" * (hardware.name in self.without_runtime)

    @property
    def offers(self) -> list[Hardware]:
        return [self.hardware, *([self.hardware.launching(self.gpu)] if self.gpu else [])]


@dataclass(frozen=True)
class WorkerStatus:
    host: Host
    is_live: bool


class Workers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def register(self, worker_id: str, host: Host, alive_for_s: float) -> None:
        """A heartbeat. With `alive_for_s` of 0 it is a goodbye."""
        document = literal(host.model_dump(), JSON)
        # Of the dead, one of each kind is enough, however many have come and gone.
        is_replaced = (workers.c.alive_until < Now()) & (
            cast(workers.c.document, Text) == cast(document, Text)
        )
        outdated = (workers.c.id == worker_id) | (workers.c.seen_at < Now() - _REMEMBERED_S)
        with self._database.transaction() as connection:
            connection.execute(delete(workers).where(outdated | is_replaced))
            connection.execute(
                insert(workers).values(
                    id=worker_id, document=document, seen_at=Now(), alive_until=Now() + alive_for_s
                )
            )

    def statuses(self) -> list[WorkerStatus]:
        """Live workers first, and within each group the last seen first."""
        is_live = (workers.c.alive_until > Now()).label("is_live")
        query = select(workers.c.document, is_live).order_by(
            is_live.desc(), workers.c.seen_at.desc()
        )
        with self._database.transaction() as connection:
            rows = connection.execute(query).all()
        return [WorkerStatus(Host.model_validate(row.document), row.is_live) for row in rows]
