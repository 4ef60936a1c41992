"""Tells jobs that wait what they wait for, and queued ones their places."""

from collections.abc import Sequence

from tunery.documents import Job, Waiting
from tunery.documents.waiting import WAITING_FOR_CORES, WAITING_FOR_DEVICE, WaitReason
from tunery_api.context import project, store
from tunery_storage.identical_jobs import running_twins
from tunery_storage.leases import PRIVATE_QUEUE
from tunery_storage.turns import Line
from tunery_storage.workers import WorkerStatus
from tunery_worker.queue import queues_served

_BY_STAGE = {
    WAITING_FOR_CORES: Waiting(
        reason=WaitReason.CORES,
        message="It waits for cores on which another job is timing. This costs it no budget.",
    ),
    WAITING_FOR_DEVICE: Waiting(
        reason=WaitReason.DEVICE,
        message="It waits for one of its target's devices, which are all busy.",
    ),
}
_FOR_ITS_COMMAND = Waiting(
    reason=WaitReason.COMMAND, message="It waits for the command that submitted it to run it."
)
_JUST_TAKEN = Waiting(place=1, reason=WaitReason.TURN, message="It is next in the queue.")


def with_waiting(jobs: Sequence[Job]) -> list[Job]:
    """The caller's own jobs, with `waiting` filled in for those that wait."""
    queued = [job for job in jobs if job.state == "queued"]
    found = _of_queued(queued) if queued else {}
    found |= {
        j.id: _BY_STAGE[j.stage] for j in jobs if j.state == "running" and j.stage in _BY_STAGE
    }
    return [job.model_copy(update={"waiting": found.get(job.id)}) for job in jobs]


def _of_queued(jobs: Sequence[Job]) -> dict[str, Waiting]:
    line, workers = Line(store().database, project()), store().workers.statuses()
    twins = running_twins(store().database, project(), {job.id: job.model for job in jobs})
    found = {job.id: _JUST_TAKEN for job in jobs}  # For those that have left the line meanwhile.
    for queue in {line.queue_of[job.id] for job in jobs if job.id in line.queue_of}:
        own = {job.id: job for job in jobs if line.queue_of.get(job.id) == queue}
        if queue == PRIVATE_QUEUE:
            found |= dict.fromkeys(own, _FOR_ITS_COMMAND)
            continue
        serving = [seen for seen in workers if queue in _queues_of(seen)]
        live = [seen for seen in serving if seen.is_live]
        # With no live worker, the order is the one that the last seen would keep.
        kinds = set(map(_queues_of, live or serving[:1])) or {(queue,)}
        places = [line.places(queues, own) for queues in kinds]
        for job in own.values():
            place = min(each[job.id] for each in places)
            found[job.id] = _explained(job, place, bool(live), twins.get(job.id))
    return found


def _queues_of(worker: WorkerStatus) -> tuple[str, ...]:
    return tuple(queues_served(worker.host.offers))


def _explained(job: Job, place: int, has_worker: bool, twin: str | None) -> Waiting:
    if not has_worker:
        reason, cause = WaitReason.NO_WORKER, f"No worker is live for {job.target}, so it waits."
    elif twin:
        reason = WaitReason.IDENTICAL_JOB
        cause = f"It waits for the identical job {twin}, which is running, to reuse its result."
    elif place == 1:
        reason, cause = WaitReason.TURN, "It waits for a free worker."
    else:
        ahead = "1 job starts" if place == 2 else f"{place - 1:,} jobs start"
        reason, cause = WaitReason.TURN, f"It waits for its turn: {ahead} before it."
    where = "It is next in the queue." if place == 1 else f"It is number {place:,} in the queue."
    return Waiting(place=place, reason=reason, message=f"{where} {cause}")
