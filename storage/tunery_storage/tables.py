"""The database's tables. A change here needs a migration. Times are seconds since the epoch."""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    String,
    Table,
    Text,
    text,
)

POOL = "*"  # Stands in for a project, on the records that every project reads.

metadata = MetaData()


def _uploads(name: str) -> Table:
    return Table(
        name,
        metadata,
        Column("project", String, primary_key=True),
        Column("id", String, primary_key=True),
        Column("document", JSON, nullable=False),
        Column("files", JSON, nullable=False),
        Column("created_at", Double, nullable=False),
        Column("used_at", Double, nullable=False, server_default="0"),  # By an upload or a job.
        Index(f"{name}_by_age", "project", "created_at", "id"),
    )


models, samples, pins = _uploads("models"), _uploads("samples"), _uploads("pins")
calibrations = _uploads("calibrations")

fingerprints = Table(
    "fingerprints",
    metadata,
    Column("project", String, primary_key=True),
    Column("fingerprint", String, primary_key=True),
    Column("model", String, nullable=False),  # Or the id of calibration data.
    Column("name", String),  # Of the model's main file among them.
    Index("fingerprints_by_model", "project", "model"),
)

model_names = Table(
    "model_names",
    metadata,
    Column("project", String, primary_key=True),
    Column("model", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("used_at", Double, nullable=False),  # By an upload.
)

_RUNNING, _NEWS = text("state = 'running'"), text("is_news IS NOT NULL")

jobs = Table(
    "jobs",
    metadata,
    Column("id", String, primary_key=True),
    Column("project", String, nullable=False),
    Column("request", JSON, nullable=False),
    Column("inputs", JSON, nullable=False),
    Column("more_inputs", JSON, nullable=False, server_default="[]"),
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
    Column("crashes", Integer, nullable=False, server_default="0"),  # Attempts that broke off.
    Column("work", String),  # The same for jobs that would build the same in the same way.
    Column("request_id", String),
    Column("lease_expires_at", Double),
    Column("created_at", Double, nullable=False),
    Column("finished_at", Double),
    Column("model_name", String),
    Column("speed", JSON, nullable=False, server_default="{}"),
    Column("warnings", JSON, nullable=False, server_default="[]"),
    Column("log", JSON, nullable=False, server_default="[]"),
    Column("idempotency_key", String),
    Column("request_digest", String),  # Of the request as it was sent with that key.
    Column("is_news", Boolean),  # From its end until `deliveries` has its webhooks. Else null.
    Column("search", JSON),
    Column("accuracy", JSON),
    Column("submitted_by", JSON),
    Column("release_version", Integer),
    Column("cores", JSON),  # Of the worker that has taken it.
    Index("jobs_by_key", "project", "idempotency_key", unique=True),
    Index("jobs_news", "finished_at", sqlite_where=_NEWS, postgresql_where=_NEWS),
    Index("jobs_by_state", "state", "queue", "created_at"),
    Index("jobs_in_line", "state", "queue", "project", "created_at", "id", "work"),
    Index("jobs_by_age", "project", "created_at", "id"),
    Index("jobs_by_project_state", "project", "state", "created_at", "id"),
    Index(
        "jobs_one_at_work", "work", unique=True, sqlite_where=_RUNNING, postgresql_where=_RUNNING
    ),
)

# Each project's last turn for the workers that serve these queues, which `turns` explains.
turns = Table(
    "turns",
    metadata,
    Column("queues", String, primary_key=True),
    Column("project", String, primary_key=True),
    Column("number", BigInteger, nullable=False),
)

# An unfinished job's trials of each workload, by all its attempts and helpers.
tallies = Table(
    "tallies",
    metadata,
    Column("job", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("trials", Integer, nullable=False),
    Column("without_gain", Integer, nullable=False),
)

# The workloads that are having trials.
claims = Table(
    "claims",
    metadata,
    Column("key", String, primary_key=True),
    Column("job", String, nullable=False),
    Column("holder", String),  # An attempt or a helper. Null while it is kept for the job.
    Column("wanted_by", String),  # The job whose turn is next.
    Column("expires_at", Double, nullable=False),
)

# The running jobs that other workers may help to tune.
offers = Table(
    "offers",
    metadata,
    Column("job", String, primary_key=True),
    Column("attempt", Integer, nullable=False),
    Column("compiler", String, nullable=False),
    Column("most_helpers", Integer, nullable=False),
    Column("workloads", JSON),  # Null until the model is imported.
)

helpers = Table(
    "helpers",
    metadata,
    Column("id", String, primary_key=True),
    Column("job", String, nullable=False),
    Column("attempt", Integer, nullable=False),
    Column("cores", JSON, nullable=False),
    Column("expires_at", Double, nullable=False),
)

releases = Table(
    "releases",
    metadata,
    Column("project", String, primary_key=True),
    Column("name", String, primary_key=True),
    Column("version", Integer, nullable=False),  # The current one.
    Column("last_version", Integer, nullable=False),
    Column("last_move", Integer, nullable=False),
)

# The versions that have not been pruned. A job that is named here cannot be deleted.
release_jobs = Table(
    "release_jobs",
    metadata,
    Column("project", String, primary_key=True),
    Column("release", String, primary_key=True),
    Column("version", Integer, primary_key=True),
    Column("target", String, primary_key=True),
    Column("job", String, nullable=False),
    Index("release_jobs_by_job", "job"),
)

release_moves = Table(
    "release_moves",
    metadata,
    Column("project", String, primary_key=True),
    Column("release", String, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("id", String, nullable=False),  # Of its webhooks.
    Column("action", String, nullable=False),
    Column("version", Integer, nullable=False),
    Column("replaced", Integer),
    Column("jobs", JSON, nullable=False),
    Column("moved_at", Double, nullable=False),
    Column("moved_by", JSON, nullable=False),
    Column("idempotency_key", String),
    Column("request_digest", String),
    Column("is_news", Boolean),  # As a job's.
    Index("release_moves_by_version", "project", "release", "version"),
    Index("release_moves_by_key", "project", "release", "idempotency_key", unique=True),
    Index("release_moves_news", "moved_at", sqlite_where=_NEWS, postgresql_where=_NEWS),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("endpoint", String, primary_key=True),
    Column("id", String, primary_key=True),
    Column("body", Text, nullable=False),
    Column("tries", Integer, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("due_at", Double, nullable=False),
    Index("deliveries_by_time", "endpoint", "due_at"),
)

builds = Table(
    "builds",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("project", String, nullable=False),
    Column("key", String, nullable=False),
    Column("selection", String, nullable=False),
    Column("samples", String),
    Column("document", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("builds_by_key", "project", "key", "selection"),
)

# A row for each key that has records or settlements, so for plans too. `target` is a digest.
workloads = Table(
    "workloads",
    metadata,
    Column("project", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("operator", String, nullable=False),
    Column("target", String, nullable=False),
    Column("cpu", String, nullable=False),
    Column("threads", Integer, nullable=False),
    Column("document", JSON, nullable=False),
    Column("updated_at", Double, nullable=False),
    Column("digest", String),  # Of the workload alone.
    Index("workloads_by_target", "project", "target"),
    Index("workloads_by_digest", "project", "digest"),
)

records = Table(
    "records",
    metadata,
    Column("project", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("config", String, primary_key=True),
    Column("seconds", Double),
    Column("document", JSON, nullable=False),
    Column("created_at", Double, nullable=False),
    Index("records_by_speed", "project", "key", "seconds"),
)

settlements = Table(
    "settlements",
    metadata,
    Column("project", String, primary_key=True),
    Column("key", String, primary_key=True),
    Column("effort", String, primary_key=True),
)

workers = Table(
    "workers",
    metadata,
    Column("id", String, primary_key=True),
    Column("document", JSON, nullable=False),
    Column("seen_at", Double, nullable=False),
    Column("alive_until", Double, nullable=False),
)

tokens = Table(
    "tokens",
    metadata,
    Column("id", String, primary_key=True),
    Column("sha256", String, nullable=False),
    Column("project", String, nullable=False),
    Column("role", String, nullable=False),
    Column("name", String, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked_at", Double),
    Index("tokens_by_hash", "sha256", unique=True),
)

counters = Table(
    "counters",
    metadata,
    Column("name", String, primary_key=True),
    Column("label", String, primary_key=True),
    Column("value", Double, nullable=False),
)

# The ledger that `files` explains.
blobs = Table(
    "blobs",
    metadata,
    Column("sha256", String, primary_key=True),
    Column("size", BigInteger, nullable=False),
    Column("stamp", String),
    Column("version", BigInteger, nullable=False),
    Column("kept_until", Double, nullable=False),
    Column("released_at", Double, nullable=False, server_default="0"),
)

# One row, which `ownership` explains.
identity = Table(
    "identity",
    metadata,
    Column("row", Integer, primary_key=True, autoincrement=False),
    Column("id", String, nullable=False),
)
