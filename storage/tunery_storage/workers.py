"""The workers that have registered, with their hardware."""

import time
from dataclasses import dataclass

from pydantic import BaseModel
from sqlalchemy import delete, insert, select

from tunery.gpus import Gpu
from tunery.hardware import Hardware
from tunery_storage.database import Database
from tunery_storage.tables import workers

_REMEMBERED_S = 30 * 86400


class Host(BaseModel, frozen=True):
    """What a worker offers: its hardware, the version of its compiler, and its tuners."""

    hardware: Hardware
    compiler: str
    tuners: tuple[str, ...] = ("xgb",)
    gpu: Gpu | None = None

    @property
    def offers(self) -> list[Hardware]:
        return [self.hardware, *([self.hardware.launching(self.gpu)] if self.gpu else [])]


@dataclass(frozen=True)
class Sighting:
    host: Host
    is_live: bool


class Workers:
    def __init__(self, database: Database) -> None:
        self._database = database

    def register(self, worker_id: str, host: Host, alive_for_s: float) -> None:
        """A heartbeat. With `alive_for_s` of 0 it is a goodbye."""
        now = time.time()
        outdated = (workers.c.id == worker_id) | (workers.c.seen_at < now - _REMEMBERED_S)
        with self._database.transaction() as connection:
            connection.execute(delete(workers).where(outdated))
            connection.execute(
                insert(workers).values(
                    id=worker_id,
                    document=host.model_dump(),
                    seen_at=now,
                    alive_until=now + alive_for_s,
                )
            )

    def sightings(self) -> list[Sighting]:
        """Live workers first, and within each group the last seen first."""
        is_live = (workers.c.alive_until > time.time()).label("is_live")
        query = select(workers.c.document, is_live).order_by(
            is_live.desc(), workers.c.seen_at.desc()
        )
        with self._database.transaction() as connection:
            rows = connection.execute(query).all()
        return [Sighting(Host.model_validate(row.document), row.is_live) for row in rows]
