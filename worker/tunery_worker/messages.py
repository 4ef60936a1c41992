"""What a worker and its compiler child say to each other, as JSON over a socket."""

from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from tunery.constants import Precision
from tunery.documents import (
    InputTensor,
    JobError,
    SearchProgress,
    TuningOptions,
    TuningSummary,
    Verification,
)
from tunery_common.cores import CoreNews
from tunery_common.limits import Limits
from tunery_common.records import History, Lookup, Record
from tunery_common.runtimes import RuntimeFiles
from tunery_common.shared_tuning import OfferedWorkload, Tally
from tunery_common.targets import NamedTarget


class BaseAssignment(BaseModel):
    lock_dir: Path
    target: NamedTarget
    threads: int
    precision: Precision
    tuning: TuningOptions
    force: bool
    runtime: RuntimeFiles | None = None


class HelpAssignment(BaseAssignment):
    """Trials for another worker's job. The child asks for the workloads when it is ready."""

    kind: Literal["help_assignment"] = "help_assignment"


class Assignment(BaseAssignment):
    """The child's work. With `verify_only`, `output` already holds the artifact."""

    kind: Literal["assignment"] = "assignment"
    model: Path
    params: Path | None = None
    shape_sets: list[list[InputTensor]]
    sample_inputs: Path | None
    sample_outputs: Path | None
    pin: Path | None
    limits: Limits
    calibration: dict[str, Path] = {}  # By the user's names. Verifying needs none.
    max_error: float | None = None
    keep_float32: list[str] = []
    spent: TuningSummary  # By earlier attempts.
    verify_only: bool
    model_name: str | None
    job_id: str | None = None  # These two are for the report.
    job_url: str | None = None
    memory_cap: int
    output: Path


class Progress(BaseModel):
    kind: Literal["progress"] = "progress"
    stage: str | None = None
    search: SearchProgress | None = None
    tuning: TuningSummary | None = None
    verification: Verification | None = None


class HistoryWanted(BaseModel):
    kind: Literal["history_wanted"] = "history_wanted"
    keys: list[str]


class Histories(BaseModel):
    kind: Literal["histories"] = "histories"
    by_key: dict[str, History]


class RelatedWanted(BaseModel):
    kind: Literal["related_wanted"] = "related_wanted"
    target: dict[str, Any]
    templates: list[str]
    limit: int


class SimilarWanted(BaseModel):
    kind: Literal["similar_wanted"] = "similar_wanted"
    digests: list[str]


class Related(BaseModel):
    """The answer to either of those."""

    kind: Literal["related"] = "related"
    records: list[Record]


class TalliesWanted(BaseModel):
    kind: Literal["tallies_wanted"] = "tallies_wanted"


class Tallies(BaseModel):
    kind: Literal["tallies"] = "tallies"
    by_key: dict[str, Tally]
    helpers: int


class ClaimWanted(BaseModel):
    kind: Literal["claim_wanted"] = "claim_wanted"
    key: str
    is_waiting: bool


class ClaimAnswer(BaseModel):
    kind: Literal["claim_answer"] = "claim_answer"
    is_granted: bool


class Released(BaseModel):
    kind: Literal["released"] = "released"


class OfferWanted(BaseModel):
    kind: Literal["offer_wanted"] = "offer_wanted"


class Offered(BaseModel):
    """From the job's child to its worker, and from a helper to its own child."""

    kind: Literal["offered"] = "offered"
    workloads: list[OfferedWorkload]
    most_helpers: int = 0


class Withdrawn(BaseModel):
    """The worker acts on it before it answers the next question."""

    kind: Literal["withdrawn"] = "withdrawn"


class Waited(BaseModel):
    """For cores that another job was timing on, for a device, or for the worker."""

    kind: Literal["waited"] = "waited"
    seconds: float


class AboutCores(BaseModel):
    kind: Literal["about_cores"] = "about_cores"
    news: CoreNews


class Measured(BaseModel):
    kind: Literal["measured"] = "measured"
    record: Record
    is_gain: bool | None = None  # None if it is no trial.


class Finished(BaseModel):
    kind: Literal["finished"] = "finished"
    lookups: list[Lookup]


class Failed(BaseModel):
    kind: Literal["failed"] = "failed"
    error: JobError


_FromWorker = Assignment | HelpAssignment | Histories | Related | Tallies | ClaimAnswer
_Questions = (
    HistoryWanted | RelatedWanted | SimilarWanted | TalliesWanted | ClaimWanted | OfferWanted
)
_Waits = Waited | AboutCores
_News = Progress | Released | Offered | Withdrawn | _Waits | Measured | Finished | Failed
Message = _FromWorker | _Questions | _News


class _Envelope(BaseModel):
    message: Message = Field(discriminator="kind")


def send(connection: Connection, message: Message) -> None:
    connection.send_bytes(_Envelope(message=message).model_dump_json().encode())


def receive(connection: Connection) -> Message:
    return _Envelope.model_validate_json(connection.recv_bytes()).message
