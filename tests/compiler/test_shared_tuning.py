"""A session beside helpers, and beside other jobs."""

import json
import random

import pytest

from tests.compiling import HOST, Notebook
from tests.open_workloads import open_workload_for
from tests.tuning import SimulatedMachine, tune
from tests.workloads import FLOAT_TEMPLATES, workload_for
from tunery_compiler.tuning.coordinator import Alone
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import parse_workload

OURS, THEIRS = SimulatedMachine.task(), SimulatedMachine.task(rows=400)


class Beside(Alone):
    """Another has claimed `THEIRS`, until it has been waited for so often."""

    def __init__(self, store, waits=10**6):
        super().__init__(store)
        self.waits = waits

    def claim(self, key, is_waiting):
        self.waits -= is_waiting
        return key != THEIRS.key or self.waits <= 0


def their_record():
    return THEIRS.record(THEIRS.default, status="ok", seconds=1e-3, tuner="xgb")


def test_a_job_goes_on_with_its_other_workloads_and_then_waits_for_its_turn():
    notebook, machine = Notebook(), SimulatedMachine(lambda _: 1e6)
    job = {"coordinator": Beside(notebook, waits=2)}
    tune([THEIRS, OURS], notebook, machine, job=job, tuner="random", early_stopping=2)
    measured = [candidate.template.workload for candidate in machine.measured]
    assert measured == 3 * [OURS.workload] + 3 * [THEIRS.workload]


def test_it_waits_no_longer_than_its_budget_and_uses_what_the_other_found():
    notebook = Notebook()
    notebook.tuning = lambda _: notebook.add(their_record())
    job, options = {"coordinator": Beside(notebook)}, {"early_stopping": 1, "budget_s": 2}
    summary = tune([THEIRS, OURS], notebook, SimulatedMachine(), job=job, tuner="random", **options)
    assert (summary.stopped, summary.tuned, summary.reused) == ("budget", 1, 1)


def test_a_trial_that_a_helper_adds_at_the_last_moment_is_counted():
    coordinator = Beside(notebook := Notebook())
    coordinator.withdraw = lambda: coordinator.add_trial(their_record(), is_gain=True)
    job = {"coordinator": coordinator}
    summary = tune([THEIRS, OURS], notebook, SimulatedMachine(), job=job, tuner="random", trials=2)
    assert (summary.trials, summary.tuned, summary.reused) == (3, 2, 0)


@pytest.mark.parametrize(
    ("options", "trials"), [({"budget_s": 32}, 17), ({"early_stopping": 8}, 9)]
)
def test_a_helper_doubles_the_patience_unless_that_was_given(options, trials):
    coordinator, machine = Alone(notebook := Notebook()), SimulatedMachine(lambda _: 1e6)
    coordinator.helpers = lambda: 1
    job = {"coordinator": coordinator}
    assert tune([OURS], notebook, machine, job=job, tuner="random", **options).trials == trials


@pytest.mark.parametrize("name", [template.name for template in FLOAT_TEMPLATES])
def test_a_helper_gets_the_same_key_from_what_it_is_offered(name):
    draw = random.Random(name)
    for workload in (workload_for(name, draw), open_workload_for(name, draw)):
        subject = Task(workload, HOST, 1).subject
        offered = json.loads(json.dumps(subject.workload))
        assert Task(parse_workload(offered), HOST, 1).key == subject.key


def test_so_it_does_for_a_chain():
    subject = Task(workload_for("depth_first", random.Random(0)), HOST, 1).subject
    assert (
        Task(parse_workload(json.loads(json.dumps(subject.workload))), HOST, 1).key == subject.key
    )
