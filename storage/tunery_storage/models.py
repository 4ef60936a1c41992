"""Uploaded models, each with every file name that it came under."""

import time
from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, exists, select, update

from tunery.documents import Model, PageRequest
from tunery_storage.database import Database, upsert_into
from tunery_storage.model_overviews import ModelOverview, add_jobs, add_releases
from tunery_storage.paging import read_page
from tunery_storage.searching import contains, field_of
from tunery_storage.tables import model_names, models
from tunery_storage.uploads import Stored, Uploads


def _is_named(text: str) -> ColumnElement[bool]:
    """An upload of an earlier release has its name in its document alone."""
    name = model_names.c
    is_its_own = (name.project == models.c.project) & (name.model == models.c.id)
    has_name = exists().where(is_its_own, contains(name.name, text))
    return has_name | contains(field_of(models.c.document, "name"), text)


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

    def overviews(
        self, project: str, request: PageRequest, most_jobs: int, name: str | None = None
    ) -> tuple[list[ModelOverview], str | None]:
        """A page of those that have `name` as part of a name, and the next page's `after`."""
        return self._overviews(project, request, most_jobs, *([_is_named(name)] if name else []))

    def overview(self, project: str, model_id: str, most_jobs: int) -> ModelOverview:
        found, _ = self._overviews(project, PageRequest(), most_jobs, models.c.id == model_id)
        if not found:
            raise self._not_found(model_id)
        return found[0]

    def _overviews(
        self, project: str, request: PageRequest, most_jobs: int, *conditions: ColumnElement[bool]
    ) -> tuple[list[ModelOverview], str | None]:
        rows, following = read_page(self._database, models, request, *conditions, project=project)
        by_model = {
            row.id: ModelOverview(
                Model.model_validate(row.document), datetime.fromtimestamp(row.created_at, UTC)
            )
            for row in rows
        }
        if by_model:
            self._fill_in_names(project, [each.model for each in by_model.values()])
            with self._database.transaction() as connection:
                add_jobs(connection, project, by_model, most_jobs)
                add_releases(connection, project, by_model)
        return list(by_model.values()), following

    def _fill_in_names(self, project: str, found: Sequence[Model]) -> None:
        names: dict[str, list[str]] = {model.id: [] for model in found}
        query = select(model_names).filter_by(project=project).where(model_names.c.model.in_(names))
        with self._database.transaction() as connection:
            for row in connection.execute(query.order_by(model_names.c.used_at.desc())):
                names[row.model].append(row.name)
        for model in found:
            model.names = names[model.id]
