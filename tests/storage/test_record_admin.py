import itertools
import time

import pytest

from tests.records import EFFORT, plan, record, subject
from tunery.documents.records import (
    ExportRequest,
    Imported,
    Pruned,
    PruneRequest,
    RecordPageRequest,
)
from tunery_common.records import Swap, pick_best, workload_digest
from tunery_compiler.tuning.records.local_stores import MemoryStore
from tunery_storage.tables import POOL

CONV, DENSE, POOLING = subject("conv"), subject("dense", "Other_CPU", 2), subject("max_pool")
BEST, SWAPPED, SLOW = record(1, 1.0), record(2, 1.1), record(3, 2.0)
RIVAL = record(1, 1.5, template="u")
RETIRED = record(1, 0.5, template_version=0)
FAILED_DEFAULT = record(1, None, "crashed", DENSE)
PLAN = plan([Swap(key=CONV.key, instead_of=BEST.config_id, use=SWAPPED.config_id)])
RECORDS = [BEST, SWAPPED, SLOW, RIVAL, RETIRED, record(4, None, "wrong"), FAILED_DEFAULT, PLAN]


@pytest.fixture
def keeping(store):
    settled = [entry.settled([EFFORT]) for entry in (CONV, POOLING)]
    store.record_admin.merge("p", [*RECORDS, *settled])
    return store.record_admin


def exported(keeping, project="p", **request):
    return list(keeping.export(project, ExportRequest(**request)))


def assert_holds(entries, records):
    assert sorted(map(repr, MemoryStore(entries).records)) == sorted(map(repr, records))


def test_an_export_carries_records_plans_and_efforts_and_imports_once(keeping):
    entries = exported(keeping)
    assert_holds(entries, RECORDS)
    assert {e.key for e in entries if e.settled_at == [EFFORT]} == {CONV.key, POOLING.key}

    assert exported(keeping, "q") == []
    assert keeping.merge("q", entries) == Imported(added=len(RECORDS))
    assert keeping.merge("q", entries) == Imported(unchanged=len(RECORDS))
    assert exported(keeping, "q") == entries


def test_a_best_only_export_holds_what_a_build_would_apply(keeping):
    entries = exported(keeping, best=True)
    assert_holds(entries, [BEST, SWAPPED, FAILED_DEFAULT, PLAN])
    assert sum(bool(entry.settled_at) for entry in entries) == 2


@pytest.mark.parametrize(
    ("wanted", "picked"),
    [
        ({"cpu": "other"}, [DENSE]),
        ({"cpu": "%"}, []),
        ({"cpu": "Some_"}, []),
        ({"threads": 2}, [DENSE]),
        ({"operator": "plan"}, [PLAN]),
        ({"key": CONV.key[:8]}, [CONV]),
        ({"operator": "conv", "threads": 2}, []),
    ],
)
def test_filters(keeping, wanted, picked):
    assert {e.key for e in exported(keeping, **wanted)} == {entry.key for entry in picked}


def test_pages_list_each_workload_once(keeping):
    keeping.merge("p", [record(1, 1.0, about=subject(rows=n)) for n in range(46)])
    listed, after = [], ""
    while after is not None:
        page = keeping.page("p", RecordPageRequest(after=after, limit=25))
        listed, after = [*listed, page.workloads], page.next

    assert list(map(len, listed)) == [25, 25]
    by_key = {each.key: each for page in listed for each in page}
    conv = by_key[CONV.key]
    assert len(by_key) == 50 and by_key[POOLING.key].best is None
    assert (conv.records, conv.failed, conv.settled, conv.best.seconds) == (6, 1, True, 1.0)


def test_pruning_keeps_whatever_any_worker_would_apply(keeping):
    assert keeping.prune("p", PruneRequest(dry_run=True)) == Pruned(removed=2, kept=6)
    assert_holds(exported(keeping), RECORDS)
    best = exported(keeping, best=True)

    assert keeping.prune("p", PruneRequest()) == Pruned(removed=2, kept=6)

    assert_holds(exported(keeping), [BEST, SWAPPED, RIVAL, RETIRED, FAILED_DEFAULT, PLAN])
    assert exported(keeping, best=True) == best


def test_keeping_none_forgets_old_workloads_of_one_project(keeping, store, monkeypatch):
    keeping.merge("q", RECORDS)
    later = time.time() + 1000
    monkeypatch.setattr(time, "time", lambda: later)
    keeping.merge("p", [record(2, 1.0, about=DENSE)])

    assert keeping.prune("p", PruneRequest(keep=0, older_than_s=500)).removed == len(RECORDS) - 1

    assert {entry.key for entry in exported(keeping)} == {DENSE.key}
    assert not store.records.history("p", [POOLING.key])[POOLING.key].settled_at
    assert_holds(exported(keeping, "q"), RECORDS)


WEAKEST_FIRST = [
    record(1, None, "timeout", timeout=1.0),
    record(1, None, "timeout", timeout=30.0),
    record(1, 2.0),
    record(1, 1.0),
    record(1, None, "wrong"),
]


def test_every_store_keeps_the_stronger_record_whichever_came_first(store):
    for number, pair in enumerate(itertools.permutations(WEAKEST_FIRST, 2)):
        for each in pair:
            store.records.add(str(number), each)
        stronger = [max(pair, key=WEAKEST_FIRST.index)]
        assert store.records.history(str(number), [CONV.key])[CONV.key].records == stronger
        assert MemoryStore(pair).records == stronger


def test_a_projects_failure_outweighs_the_pools_success(store):
    store.records.add(POOL, BEST)
    store.records.add("p", record(1, None, "wrong"))
    assert pick_best(store.records.history("p", [CONV.key])[CONV.key].records) is None


def test_related_records_are_the_newest_timed_ones_of_a_template_and_target(keeping, store):
    store.records.add("p", record(1, 1.0, about=DENSE))
    store.records.add("q", record(7, 1.0))
    store.records.add(POOL, newest := record(1, 1.0, about=subject("dense")))

    assert_holds(store.records.related("p", CONV.target, ["t@1"], 9), [BEST, SWAPPED, SLOW, newest])
    assert store.records.related("p", CONV.target, ["t@1", "u@1"], 1) == [newest]


def test_similar_records_are_the_fastest_of_the_project_and_the_pool_on_any_hardware(store):
    ours = [record(rows, float(rows)) for rows in range(1, 7)]
    pooled = record(1, 9.0, about=subject(cpu="Another"))
    for each in (*ours, record(7, None, "wrong"), record(1, 1.0, about=subject("dense"))):
        store.records.add("p", each)
    store.records.add(POOL, pooled)
    store.records.add("q", record(1, 1.0, about=subject(cpu="Private")))

    found = store.records.similar("p", [workload_digest(pooled.workload)])

    assert sorted(found, key=lambda each: each.seconds) == [*ours[:4], pooled]
