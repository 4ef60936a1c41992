"""Add jobs' logs, speeds and idempotency keys, models' fingerprints, and webhook deliveries."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, String, Text, text

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("jobs", Column("model_name", String))
    op.add_column("jobs", Column("speed", JSON, nullable=False, server_default="{}"))
    for name in ("warnings", "log"):
        op.add_column("jobs", Column(name, JSON, nullable=False, server_default="[]"))
    op.add_column("jobs", Column("idempotency_key", String))
    op.add_column("jobs", Column("request_digest", String))
    op.add_column("jobs", Column("is_news", Boolean))
    op.create_index("jobs_by_key", "jobs", ["project", "idempotency_key"], unique=True)
    news = text("is_news IS NOT NULL")
    op.create_index("jobs_news", "jobs", ["finished_at"], sqlite_where=news, postgresql_where=news)

    op.create_table(
        "fingerprints",
        Column("project", String, primary_key=True),
        Column("fingerprint", String, primary_key=True),
        Column("model", String, nullable=False),
    )
    op.create_index("fingerprints_by_model", "fingerprints", ["project", "model"])
    op.create_table(
        "deliveries",
        Column("endpoint", String, primary_key=True),
        Column("id", String, primary_key=True),
        Column("body", Text, nullable=False),
        Column("tries", Integer, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("due_at", Double, nullable=False),
    )
    op.create_index("deliveries_by_time", "deliveries", ["endpoint", "due_at"])
