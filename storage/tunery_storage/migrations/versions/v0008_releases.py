"""Add releases with their history, who submitted each job, and every name of a model."""

from typing import Any

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, String, column, select, table, text

revision = "0008"
down_revision = "0007"


def upgrade() -> None:
    op.add_column("jobs", Column("submitted_by", JSON))
    op.add_column("jobs", Column("release_version", Integer))
    op.create_table(
        "releases",
        Column("project", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("version", Integer, nullable=False),
        Column("last_version", Integer, nullable=False),
        Column("last_move", Integer, nullable=False),
    )
    op.create_table(
        "release_jobs",
        Column("project", String, primary_key=True),
        Column("release", String, primary_key=True),
        Column("version", Integer, primary_key=True),
        Column("target", String, primary_key=True),
        Column("job", String, nullable=False),
    )
    op.create_index("release_jobs_by_job", "release_jobs", ["job"])
    op.create_table(
        "release_moves",
        Column("project", String, primary_key=True),
        Column("release", String, primary_key=True),
        Column("number", Integer, primary_key=True),
        Column("id", String, nullable=False),
        Column("action", String, nullable=False),
        Column("version", Integer, nullable=False),
        Column("replaced", Integer),
        Column("jobs", JSON, nullable=False),
        Column("moved_at", Double, nullable=False),
        Column("moved_by", JSON, nullable=False),
        Column("idempotency_key", String),
        Column("request_digest", String),
        Column("is_news", Boolean),
    )
    of_release, news = ["project", "release"], text("is_news IS NOT NULL")
    op.create_index("release_moves_by_version", "release_moves", [*of_release, "version"])
    op.create_index(
        "release_moves_by_key", "release_moves", [*of_release, "idempotency_key"], unique=True
    )
    op.create_index(
        "release_moves_news",
        "release_moves",
        ["moved_at"],
        sqlite_where=news,
        postgresql_where=news,
    )

    op.add_column("fingerprints", Column("name", String))
    names = op.create_table(
        "model_names",
        Column("project", String, primary_key=True),
        Column("model", String, primary_key=True),
        Column("name", String, primary_key=True),
        Column("used_at", Double, nullable=False),
    )
    op.bulk_insert(names, _first_names())


def _first_names() -> list[dict[str, Any]]:
    models = table(
        "models", column("project"), column("id"), column("document", JSON), column("created_at")
    )
    return [
        {"project": project, "model": model, "name": document["name"], "used_at": created_at}
        for project, model, document, created_at in op.get_bind().execute(select(models))
        if document.get("name")
    ]
