"""Add tokens, counters and the ledger of blobs, with what paging, retention and retries need."""

import time

from alembic import op
from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    Double,
    Integer,
    String,
    column,
    select,
    table,
    text,
)

revision = "0004"
down_revision = "0003"

_UPLOADS = ("models", "samples", "pins")


def upgrade() -> None:
    for name in _UPLOADS:
        op.add_column(name, Column("used_at", Double, nullable=False, server_default="0"))
        op.execute(table(name, column("used_at")).update().values(used_at=time.time()))
        op.create_index(f"{name}_by_age", name, ["project", "created_at", "id"])

    op.add_column("jobs", Column("crashes", Integer, nullable=False, server_default="0"))
    op.add_column("jobs", Column("work", String))
    op.add_column("jobs", Column("request_id", String))
    op.create_index("jobs_by_age", "jobs", ["project", "created_at", "id"])
    op.create_index("jobs_by_project_state", "jobs", ["project", "state", "created_at", "id"])
    running = text("state = 'running'")
    op.create_index(
        "jobs_one_at_work",
        "jobs",
        ["work"],
        unique=True,
        sqlite_where=running,
        postgresql_where=running,
    )

    op.create_table(
        "tokens",
        Column("id", String, primary_key=True),
        Column("sha256", String, nullable=False),
        Column("project", String, nullable=False),
        Column("role", String, nullable=False),
        Column("name", String, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("revoked_at", Double),
    )
    op.create_index("tokens_by_hash", "tokens", ["sha256"], unique=True)
    op.create_table(
        "counters",
        Column("name", String, primary_key=True),
        Column("label", String, primary_key=True),
        Column("value", Double, nullable=False),
    )
    blobs = op.create_table(
        "blobs",
        Column("sha256", String, primary_key=True),
        Column("size", BigInteger, nullable=False),
        Column("stamp", String),
        Column("version", BigInteger, nullable=False),
        Column("kept_until", Double, nullable=False),
    )
    rows = [
        {"sha256": sha256, "size": size, "version": 0, "kept_until": 0}
        for sha256, size in _sizes_of_named_blobs().items()
    ]
    op.bulk_insert(blobs, rows)


def _sizes_of_named_blobs() -> dict[str, int]:
    sizes = {}
    for name, holder in [*((name, "files") for name in _UPLOADS), ("jobs", "artifacts")]:
        for files in op.get_bind().scalars(select(table(name, column(holder, JSON)))):
            sizes.update({blob["sha256"]: blob["size"] for blob in (files or {}).values()})
    return sizes
