"""Let workers share a job's tuning, and find a workload's records on other hardware."""

from alembic import op
from sqlalchemy import (
    JSON,
    Column,
    Double,
    Integer,
    String,
    bindparam,
    column,
    select,
    table,
    tuple_,
)

from tunery_common.records import workload_digest

revision = "0009"
down_revision = "0008"

_BATCH = 1000


def upgrade() -> None:
    op.create_table(
        "tallies",
        Column("job", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("trials", Integer, nullable=False),
        Column("without_gain", Integer, nullable=False),
    )
    op.create_table(
        "claims",
        Column("key", String, primary_key=True),
        Column("job", String, nullable=False),
        Column("holder", String),
        Column("wanted_by", String),
        Column("expires_at", Double, nullable=False),
    )
    op.create_table(
        "offers",
        Column("job", String, primary_key=True),
        Column("attempt", Integer, nullable=False),
        Column("compiler", String, nullable=False),
        Column("most_helpers", Integer, nullable=False),
        Column("workloads", JSON),
    )
    op.create_table(
        "helpers",
        Column("id", String, primary_key=True),
        Column("job", String, nullable=False),
        Column("attempt", Integer, nullable=False),
        Column("cores", JSON, nullable=False),
        Column("expires_at", Double, nullable=False),
    )
    op.add_column("jobs", Column("cores", JSON))
    op.add_column("workloads", Column("digest", String))
    _fill_digests()
    op.create_index("workloads_by_digest", "workloads", ["project", "digest"])


def _fill_digests() -> None:
    project, key = column("project", String), column("key", String)
    document = column("document", JSON)
    workloads = table("workloads", project, key, document, column("digest"))
    fill = workloads.update().where(project == bindparam("p"), key == bindparam("k"))
    page = select(project, key, document).order_by(project, key).limit(_BATCH)
    connection, last = op.get_bind(), ("", "")
    while rows := connection.execute(page.where(tuple_(project, key) > last)).all():
        values = [{"p": p, "k": k, "digest": workload_digest(d["workload"])} for p, k, d in rows]
        connection.execute(fill, values)
        last = rows[-1].project, rows[-1].key
