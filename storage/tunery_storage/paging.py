"""A project's rows, the newest first. A page costs the same however deep it lies."""

from typing import Any

from sqlalchemy import ColumnElement, Row, Table, select, tuple_

from tunery.documents import PageRequest
from tunery_storage.database import Database


def read_page(
    database: Database,
    table: Table,
    request: PageRequest,
    *conditions: ColumnElement[bool],
    **columns: str,
) -> tuple[list[Row[Any]], str | None]:
    """The rows, and the next page's `after`."""
    order = table.c.created_at, table.c.id
    query = select(table).filter_by(**columns).where(*conditions)
    query = query.order_by(*(column.desc() for column in order))
    if request.after:
        created_at, _, last_id = request.after.partition("_")
        query = query.where(tuple_(*order) < (float(created_at), last_id))
    with database.transaction() as connection:
        rows = list(connection.execute(query.limit(request.limit + 1)))
    shown = rows[: request.limit]
    return shown, f"{shown[-1].created_at!r}_{shown[-1].id}" if rows[request.limit :] else None
