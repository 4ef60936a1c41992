"""Add the database's id, and the time at which a row last let go of each blob."""

import time

from alembic import op
from sqlalchemy import Column, Double, Integer, String, column, table, update

revision = "0006"
down_revision = "0005"


def upgrade() -> None:
    op.create_table(
        "identity",
        Column("row", Integer, primary_key=True, autoincrement=False),
        Column("id", String, nullable=False),
    )
    op.add_column("blobs", Column("released_at", Double, nullable=False, server_default="0"))
    # The backup from just before the upgrade may name one that has been deleted since.
    op.execute(update(table("blobs", column("released_at"))).values(released_at=time.time()))
