"""Uploaded models, each with every file name that it came under."""

import time
from collections.abc import Sequence

from sqlalchemy import select, update

from tunery.documents import Model, PageRequest
from tunery_storage.database import Database, upsert_into
from tunery_storage.tables import model_names, models
from tunery_storage.uploads import Stored, Uploads


class Models(Uploads[Model]):
    def __init__(self, database: Database) -> None:
        super().__init__(database, models, Model)

    def add_name(self, project: str, model: Model, name: str) -> Model:
        """The result has it first, even if another upload has come since."""
        now = time.time()
        used = update(models).filter_by(project=project, id=model.id).values(used_at=now)
        with self._database.transaction() as connection:
            if name and connection.execute(used).rowcount:  # Or the model has just been deleted.
                row = upsert_into(connection, model_names)
                row = row.values(project=project, model=model.id, name=name, used_at=now)
                key = model_names.primary_key
                connection.execute(
                    row.on_conflict_do_update(index_elements=key, set_={"used_at": now})
                )
        self._fill_in_names(project, [model])
        model.names.sort(key=lambda other: other != name)
        return model

    def find(self, project: str, upload_id: str) -> Stored[Model] | None:
        if stored := super().find(project, upload_id):
            self._fill_in_names(project, [stored.document])
        return stored

    def page(self, project: str, request: PageRequest) -> tuple[list[Model], str | None]:
        found, following = super().page(project, request)
        self._fill_in_names(project, found)
        return found, following

    def _fill_in_names(self, project: str, found: Sequence[Model]) -> None:
        names: dict[str, list[str]] = {model.id: [] for model in found}
        query = select(model_names).filter_by(project=project).where(model_names.c.model.in_(names))
        with self._database.transaction() as connection:
            for row in connection.execute(query.order_by(model_names.c.used_at.desc())):
                names[row.model].append(row.name)
        for model in found:
            model.names = names[model.id]
