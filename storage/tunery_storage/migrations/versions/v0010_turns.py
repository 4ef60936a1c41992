"""Let projects take turns for workers."""

from alembic import op
from sqlalchemy import BigInteger, Column, String

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "turns",
        Column("queues", String, primary_key=True),
        Column("project", String, primary_key=True),
        Column("number", BigInteger, nullable=False),
    )
    op.create_index(
        "jobs_in_line", "jobs", ["state", "queue", "project", "created_at", "id", "work"]
    )
