"""What a job waits for."""

from enum import StrEnum

from pydantic import BaseModel, Field


class WaitReason(StrEnum):
    """These words are stable. A later release may add others."""

    TURN = "turn"  # For a worker to be free, and for the jobs before it.
    NO_WORKER = "no_worker"  # No live worker takes jobs for its target.
    IDENTICAL_JOB = "identical_job"  # One is running, and this job will get its artifact.
    COMMAND = "command"  # The `tunery compile` with no server that submitted it will run it.
    CORES = "cores"  # It is running, and another job is timing on its worker's cores.
    DEVICE = "device"  # It is running, and its target's devices are busy.


# The stages of a running job that waits.
WAITING_FOR_CORES, WAITING_FOR_DEVICE = "waiting for cores", "waiting for a device"


class Waiting(BaseModel):
    place: int | None = Field(
        default=None,
        description="Its place in the queue, from 1. Null if it does not wait in the queue.",
    )
    # Not the enumeration, so that a client can read the reasons of a later server.
    reason: str = Field(
        description=f"One of {', '.join(WaitReason)}. A later release may add others."
    )
    message: str = Field(description="The place and the reason, for people to read.")
