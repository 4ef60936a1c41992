"""The counts behind the metrics. Workers have no port, so they count in the database."""

import math
from collections import defaultdict
from collections.abc import Mapping

from sqlalchemy import Connection, select

from tunery_storage.database import Database, upsert_into
from tunery_storage.tables import counters

# Each has one label.
JOBS_ENDED, CACHE, TRIALS, CRASHES = "jobs_ended", "cache", "trials", "crashes"
STAGE_SECONDS = "stage_seconds"
STAGE_BUCKETS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, 3600, math.inf)

Amounts = Mapping[tuple[str, str], float]  # By name and label.


def count(connection: Connection, amounts: Amounts) -> None:
    """It must end its transaction, since all processes wait for these few rows."""
    statement = upsert_into(connection, counters)
    statement = statement.on_conflict_do_update(
        index_elements=["name", "label"],
        set_={"value": counters.c.value + statement.excluded.value},
    )
    for (name, label), amount in sorted(amounts.items()):
        if amount:
            connection.execute(statement, {"name": name, "label": label, "value": amount})


def stage_time(stage: str, seconds: float) -> Amounts:
    bucket = next(bound for bound in STAGE_BUCKETS if seconds <= bound)
    return {(STAGE_SECONDS, stage): max(seconds, 0), (stages_within(bucket), stage): 1}


def stages_within(bucket: float) -> str:
    """The counter of the stages that fell into that bucket, and into no lower one."""
    return f"stages_within_{bucket:g}"


def read_counters(database: Database) -> dict[str, dict[str, float]]:
    values: dict[str, dict[str, float]] = defaultdict(dict)
    with database.transaction() as connection:
        for row in connection.execute(select(counters)):
            values[row.name][row.label] = row.value
    return values
