"""Add workloads and pins, and move each template's version from the key into its records.

Plans and settlements name keys without their workloads, so they cannot follow. The next job makes
them again, from the records.
"""

import hashlib
import json
from typing import Any

from alembic import op
from sqlalchemy import JSON, Column, Double, Integer, MetaData, String, Table, select

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "pins",
        Column("project", String, primary_key=True),
        Column("id", String, primary_key=True),
        Column("document", JSON, nullable=False),
        Column("files", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
    )
    workloads = op.create_table(
        "workloads",
        Column("project", String, primary_key=True),
        Column("key", String, primary_key=True),
        Column("operator", String, nullable=False),
        Column("target", String, nullable=False),
        Column("cpu", String, nullable=False),
        Column("threads", Integer, nullable=False),
        Column("document", JSON, nullable=False),
        Column("updated_at", Double, nullable=False),
    )
    op.create_index("workloads_by_target", "workloads", ["project", "target"])
    records = Table("records", MetaData(), autoload_with=op.get_bind())
    rows = op.get_bind().execute(select(records).order_by(records.c.created_at)).all()
    moved = [_moved(row._asdict()) for row in rows if not row.key.startswith("plan-")]
    op.execute("DELETE FROM settlements")
    op.execute("DELETE FROM records")
    op.bulk_insert(
        records, list({(r["project"], r["key"], r["config"]): r for r in moved}.values())
    )
    op.bulk_insert(
        workloads, list({(r["project"], r["key"]): _workload(r) for r in moved}.values())
    )


def _moved(row: dict[str, Any]) -> dict[str, Any]:
    old = row["document"]
    version, versions = int(old["versions"][old["template"]]), {"tvm": old["versions"]["tvm"]}
    key = _digest(_as_floats([old["workload"], old["target"], versions]))
    return row | {
        "key": key,
        "config": row["config"].replace(":", f"@{version}:", 1),
        "document": old | {"key": key, "versions": versions, "template_version": version},
    }


def _workload(row: dict[str, Any]) -> dict[str, Any]:
    record = row["document"]
    return {
        "project": row["project"],
        "key": row["key"],
        "operator": record["workload"]["operator"],
        "target": _digest(record["target"]),
        "cpu": record["target"]["cpu"],
        "threads": record["target"]["threads"],
        "document": {name: record[name] for name in ("key", "workload", "target", "versions")},
        "updated_at": row["created_at"],
    }


def _as_floats(value: Any) -> Any:
    return json.loads(
        json.dumps(value), parse_int=float, parse_float=lambda text: float(text) + 0.0
    )


def _digest(value: Any) -> str:
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
