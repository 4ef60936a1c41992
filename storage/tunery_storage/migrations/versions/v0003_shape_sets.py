"""Let a job have more sets of input shapes than one."""

from alembic import op
from sqlalchemy import JSON, Column

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("jobs", Column("more_inputs", JSON, nullable=False, server_default="[]"))
