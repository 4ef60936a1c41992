"""Add calibration data, and each job's search for precisions with its accuracy."""

from alembic import op
from sqlalchemy import JSON, Column, Double, String

revision = "0007"
down_revision = "0006"


def upgrade() -> None:
    op.create_table(
        "calibrations",
        Column("project", String, primary_key=True),
        Column("id", String, primary_key=True),
        Column("document", JSON, nullable=False),
        Column("files", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("used_at", Double, nullable=False, server_default="0"),
    )
    op.create_index("calibrations_by_age", "calibrations", ["project", "created_at", "id"])
    for name in ("search", "accuracy"):
        op.add_column("jobs", Column(name, JSON))
