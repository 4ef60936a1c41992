"""When a job with no budget stops, and what it says of its kernels."""

from collections import Counter

import pytest

from tests.compiling import Notebook
from tests.tuning import SimulatedMachine, session_after, tune
from tunery.documents import TuningOptions
from tunery_common.cores import Cores
from tunery_common.records import Effort, needs_trials
from tunery_common.settings import lock_dir
from tunery_compiler.target import Target
from tunery_compiler.tuning.coordinator import Alone
from tunery_compiler.tuning.stopping import USUAL_S
from tunery_compiler.tuning.tasks import Task


class Clock(Cores):
    now = 0.0

    def clock(self):
        return self.now


class SlowMachine(SimulatedMachine):
    """Each trial takes `trial_s`, and leaves its workload faster by the share `gain`."""

    def __init__(self, gain, trial_s=0.5):
        super().__init__(self._cycles)
        self.gain, self.trial_s, self.cores = gain, trial_s, Clock(lock_dir())
        self.trials = Counter()

    def _cycles(self, candidate):
        self.cores.now += self.trial_s
        self.trials[workload := candidate.template.workload] += 1
        return 1e3 * workload.rows * (1 - self.gain) ** self.trials[workload]


def model(workloads, target=SimulatedMachine.target):
    return [
        Task(SimulatedMachine.task(rows=200 + n).workload, target, 10) for n in range(workloads)
    ]


def automatic(tasks, machine, **more):
    return tune(tasks, Notebook(), machine, tuner="random", **more)


@pytest.mark.parametrize(("workloads", "most_s"), [(2, 6), (10, 21)])
def test_it_stops_soon_if_nothing_is_gained(workloads, most_s):
    summary = automatic(model(workloads), SlowMachine(gain=0))
    assert summary.stopped == "converged" and summary.seconds <= most_s
    assert summary.tuned == workloads
    assert summary.why_stopped == "Tuning stopped because little was left to gain."


def test_a_small_gain_gets_the_usual_time_and_a_plan_within_it():
    machine = SlowMachine(gain=0.02)
    session = session_after(model(10), Notebook(), machine, wants_plan=True, tuner="random")
    assert session.summary.stopped == "small_gain" and session.has_time_for_plan
    assert USUAL_S - 5 < session.summary.seconds < USUAL_S
    with session.planning() as budget:
        assert USUAL_S < session.summary.seconds + budget.left_s < 40


def test_a_plan_that_fits_only_when_the_time_is_nearly_over_is_not_made(monkeypatch):
    machine = SlowMachine(gain=0.02)
    monkeypatch.setattr(
        "tunery_compiler.tuning.session.planning_seconds",
        lambda *_: 17 if machine.cores.now > 28 else 19,
    )
    session = session_after(model(10), Notebook(), machine, wants_plan=True, tuner="random")
    assert session.summary.stopped == "small_gain" and not session.has_time_for_plan


def test_a_large_gain_goes_on_for_as_long_as_it_comes():
    machine = SlowMachine(gain=0.05)

    def dry_up(_):
        machine.gain = 0 if machine.cores.now > 60 else machine.gain

    (notebook := Notebook()).tuning = dry_up
    summary = tune(model(4), notebook, machine, tuner="random")
    assert summary.stopped == "converged" and 60 < summary.seconds < 80


@pytest.mark.parametrize(("job", "limit_s"), [({}, 600), ({"most_s": 100}, 100)])
def test_a_device_goes_on_while_it_gains_up_to_a_bound(job, limit_s):
    board = Target(SimulatedMachine.target.hardware.model_copy(update={"label": "board"}), 1)
    summary = automatic(model(4, board), SlowMachine(gain=0.015, trial_s=5), job=job)
    assert (summary.stopped, summary.seconds) == ("time_limit", limit_s)


def test_a_workload_with_a_tiny_share_gets_few_trials():
    large, tiny = Task(model(1)[0].workload, SimulatedMachine.target, 1000), model(2)[1]
    automatic([large, tiny], machine := SlowMachine(gain=0))
    assert 1 <= machine.trials[tiny.workload] <= 2 < machine.trials[large.workload]


def test_a_workload_that_is_never_called_is_tuned_even_alone():
    assert automatic([SimulatedMachine.task(calls=0)], SlowMachine(gain=0)).trials == 2


@pytest.mark.parametrize(
    ("options", "reason", "trials"),
    [
        ({"budget_s": 40}, "budget", 20),
        ({"trials": 40}, "trials", 40),
        ({"trials": 500}, "time_limit", 60),
        ({"early_stopping": 50}, "time_limit", 60),
        ({"early_stopping": 12}, "early_stopping", 39),
    ],
)
def test_an_explicit_limit_is_kept_whatever_is_gained(options, reason, trials):
    summary = automatic(model(3), SlowMachine(gain=0, trial_s=2), **options)
    assert (summary.stopped, summary.trials) == (reason, trials)


@pytest.mark.parametrize(
    ("earlier", "later", "tunes"),
    [
        ({"budget_s": 120}, {}, False),
        ({}, {}, False),
        ({}, {"budget_s": 20}, False),
        ({}, {"budget_s": 60}, True),
        ({"budget_s": 5}, {}, True),
        ({"trials": 5}, {}, True),
    ],
)
def test_which_effort_covers_which(earlier, later, tunes):
    first, second = (Effort.asked(TuningOptions(**o), "dense", ["t@1"]) for o in (earlier, later))
    assert needs_trials([first], second, force=False) == tunes


@pytest.mark.parametrize("options", [{}, {"trials": 2}])
def test_a_later_attempt_counts_what_an_earlier_one_tuned_as_tuned(options):
    notebook, tasks, machine = Notebook(), model(3), SlowMachine(gain=0)
    job = {"coordinator": Alone(notebook)}
    first = tune(tasks, notebook, machine, job=job, tuner="random", **options)
    second = tune(tasks, notebook, machine, first, job=job, tuner="random", **options)
    assert second == first and (first.tuned, first.reused) == (options.get("trials", 3), 0)
    assert len(machine.measured) == first.trials
