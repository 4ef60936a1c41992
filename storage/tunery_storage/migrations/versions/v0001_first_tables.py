"""Create the first tables."""

from alembic import op
from sqlalchemy import JSON, Column, Double, Integer, String

revision = "0001"
down_revision = None


def upgrade() -> None:
    for uploads in ("models", "samples"):
        op.create_table(
            uploads,
            Column("project", String, primary_key=True),
            Column("id", String, primary_key=True),
            Column("document", JSON, nullable=False),
            Column("files", JSON, nullable=False),
            Column("created_at", Double, nullable=False),
        )
    op.create_table(
        "jobs",
        Column("id", String, primary_key=True),
        Column("project", String, nullable=False),
        Column("request", JSON, nullable=False),
        Column("inputs", JSON, nullable=False),
        Column("hardware", JSON),
        Column("queue", String, nullable=False),
        Column("state", String, nullable=False),
        Column("stage", String, nullable=False),
        Column("cache", String, nullable=False),
        Column("tuning", JSON, nullable=False),
        Column("verification", JSON, nullable=False),
        Column("latency_ms", Double),
        Column("error", JSON),
        Column("artifacts", JSON),
        Column("attempts", Integer, nullable=False),
        Column("lease_expires_at", Double),
        Column("created_at", Double, nullable=False),
        Column("finished_at", Double),
    )
    op.create_index("jobs_by_state", "jobs", ["state", "queue", "created_at"])
    op.create_table(
        "builds",
        Column("id", Integer, primary_key=True),
        Column("project", String, nullable=False),
        Column("key", String, nullable=False),
        Column("selection", String, nullable=False),
        Column("samples", String),
        Column("document", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_index("builds_by_key", "builds", ["project", "key", "selection"])
    op.create_table(
        "records",
        Column("project", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("config", String, primary_key=True),
        Column("seconds", Double),
        Column("document", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    op.create_index("records_by_speed", "records", ["project", "key", "seconds"])
    op.create_table(
        "settlements",
        Column("project", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("effort", String, primary_key=True),
    )
    op.create_table(
        "workers",
        Column("id", String, primary_key=True),
        Column("document", JSON, nullable=False),
        Column("seen_at", Double, nullable=False),
        Column("alive_until", Double, nullable=False),
    )
