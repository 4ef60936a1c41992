import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from tests.stored import HARDWARE, new_job
from tunery_storage.turns import Line

PROJECTS = "abcd"


def take(store, queues=("q",), work_of=lambda _: None):
    lease = store.leases.claim_next(queues, HARDWARE, work_of)
    return lease and lease.job


def test_a_single_job_goes_before_the_rest_of_a_batch(store):
    batch = [new_job(store, project="a") for _ in range(4)]
    assert take(store).id == batch[0]
    first, second = (new_job(store, project="b") for _ in range(2))
    assert [take(store).id for _ in range(5)] == [first, batch[1], second, *batch[2:]]
    assert take(store) is None


def test_the_places_are_the_order_of_the_claims(store):
    draw, queues, queued = random.Random(0), ("own", "any"), {}
    for _ in range(12):
        for _ in range(draw.randrange(12)):
            project = draw.choices(PROJECTS, (6, 3, 1, 1))[0]
            job = new_job(store, project=project, queue=draw.choice([*queues, "other"]))
            queued[job] = project
        if queued:
            job = draw.choice(list(queued))
            store.jobs.cancel(queued.pop(job), job)
        if elsewhere := take(store, ("other", "any")):
            del queued[elsewhere.id]
        places = {}
        for project in PROJECTS:
            places |= Line(store.database, project).places(queues, queued)
        assert sorted(places.values()) == list(range(1, len(places) + 1))
        for job in sorted(places, key=places.get)[: draw.randrange(10)]:
            assert take(store, queues).id == job
            del queued[job]


def test_workers_that_ask_at_once_get_one_turn_each(store):
    for project in PROJECTS:
        for _ in range(6):
            new_job(store, project=project)
    with ThreadPoolExecutor(8) as pool:
        for _ in range(3):
            taken = list(pool.map(lambda _: take(store), range(8)))
            assert len({job.id for job in taken}) == 8
            assert Counter(job.project for job in taken) == dict.fromkeys(PROJECTS, 2)


def test_workers_of_two_kinds_never_take_one_job_twice(store):
    jobs = [new_job(store, project=project) for project in PROJECTS * 4]
    with ThreadPoolExecutor(8) as pool:
        taken = list(pool.map(lambda n: take(store, ("q", f"kind{n % 2}")), range(20)))
    assert sorted(job.id for job in taken if job) == sorted(jobs)


def test_turns_on_other_hardware_cost_a_project_none_here(store):
    single = new_job(store, project="a", queue="slow")
    for _ in range(3):
        new_job(store, project="a", queue="any")
        new_job(store, project="b", queue="slow")
    assert take(store, ("fast", "any")).project == "a"
    assert take(store, ("slow", "any")).id == single


def test_a_job_that_follows_an_identical_one_uses_up_no_turn(store):
    twins = [new_job(store, project="a") for _ in range(3)]
    unlike, others = new_job(store, project="a"), [new_job(store, project="b") for _ in range(2)]

    def work_of(job):
        return "same" if job.id in twins else job.id

    taken = [take(store, work_of=work_of).id for _ in range(4)]
    assert taken == [twins[0], others[0], unlike, others[1]]
    assert take(store, work_of=work_of) is None


def test_a_job_that_is_handed_back_is_its_projects_next(store):
    first, _ = new_job(store), new_job(store)
    store.leases.claim_next(["q"], HARDWARE).hand_back()
    assert take(store).id == first
