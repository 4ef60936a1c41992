"""Answers a compiler child that tunes, which has no database of its own."""

from collections.abc import Callable

from tunery_common.full_disk import disk_full, tells_of_full_disk
from tunery_common.records import Record
from tunery_storage.claims import Claims
from tunery_storage.store import Store
from tunery_worker import messages
from tunery_worker.lease_keeper import LeaseKeeper
from tunery_worker.supervisor import CompilerChild, RetryableError


class ChildRequests:
    def __init__(
        self,
        store: Store,
        project: str,
        claims: Claims,
        keeper: LeaseKeeper,
        on_record: Callable[[Record], None] = lambda _: None,
    ) -> None:
        self._store, self._project, self._claims = store, project, claims
        self._retrying, self._on_record = keeper.retrying, on_record

    def answer(self, child: CompilerChild, message: messages.Message) -> None:
        records, project, retrying = self._store.records, self._project, self._retrying
        match message:
            case messages.HistoryWanted(keys=keys):
                child.send(messages.Histories(by_key=retrying(records.history, project, keys)))
            case messages.RelatedWanted(target=target, templates=templates, limit=limit):
                related = retrying(records.related, project, target, templates, limit)
                child.send(messages.Related(records=related))
            case messages.SimilarWanted(digests=digests):
                child.send(messages.Related(records=retrying(records.similar, project, digests)))
            case messages.TalliesWanted():
                tallies, helpers = retrying(self._claims.tallies), retrying(self._claims.helpers)
                child.send(messages.Tallies(by_key=tallies, helpers=helpers))
            case messages.ClaimWanted(key=key, is_waiting=is_waiting):
                is_granted = retrying(self._claims.take, key, is_waiting)
                child.send(messages.ClaimAnswer(is_granted=is_granted))
            case messages.Released():
                retrying(self._claims.release)
            case messages.Waited(seconds=seconds):
                child.extend_deadline(seconds)
            case messages.Measured(record=record, is_gain=is_gain):
                if record.error:  # A record lasts, and a full disk is no fault of a kernel.
                    blame_a_full_disk(self._store, record.error)
                if is_gain is None:
                    retrying(records.add, project, record, self._claims.fence)
                else:
                    retrying(self._claims.add_trial, record, is_gain)
                self._on_record(record)
            case messages.Failed(error=error):
                raise error.as_exception()


def blame_a_full_disk(store: Store, failure: BaseException | str) -> None:
    if tells_of_full_disk(failure) or not store.has_room():
        raise RetryableError(*disk_full().args)
