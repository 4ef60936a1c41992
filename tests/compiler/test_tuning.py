import contextlib
import ctypes
import faulthandler
import math
import random
import time
from collections import Counter

import numpy as np
import pytest

from tests.compiling import HOST, Notebook, source_of
from tests.graphs import SMALL_CNN_KERNELS, small_cnn
from tunery.errors import TuneryError
from tunery.records import Effort, pick_best
from tunery.types import TuningOptions, TuningSummary
from tunery_compiler import apply_history_best
from tunery_compiler.graph import optimise
from tunery_compiler.graph.loading import load_graph
from tunery_compiler.kernels.dense import DenseTemplate
from tunery_compiler.kernels.epilogue import Epilogue, Step
from tunery_compiler.kernels.workloads import Dense
from tunery_compiler.target import Target
from tunery_compiler.tuning import session
from tunery_compiler.tuning.runner import LocalRunner, Outcome
from tunery_compiler.tuning.session import TuningSession
from tunery_compiler.tuning.tasks import Task, extract_tasks
from tunery_compiler.tuning.xgb import XgbTuner

SMALL = Task(Dense(rows=24, depth=32, columns=64), HOST, calls=1)


def tune(tasks, notebook, runner=None, spent=None, force=False, **options):
    tuning = TuningSession(
        tasks, notebook, TuningOptions(**options), spent or TuningSummary(), force
    )
    with contextlib.closing(LocalRunner(HOST)) as local:
        tuning.run(runner or local, notebook.tuning)
    return tuning.summary


class SimulatedMachine:
    """Its times follow a rule that the estimates know nothing of. For tests of the search alone."""

    target = Target(HOST.hardware.model_copy(update={"level": "x86-64-v3", "l2_bytes": 2**19}), 1)

    @staticmethod
    def seconds(candidate):
        knobs = candidate.knobs
        surprise = (1.6 if knobs["unroll"] == 4 else 1) * (1.4 if knobs["prefetch"] else 1)
        return candidate.cycles * surprise / 3e9

    batch_size = 2

    def prepare(self, candidates, timeout_s):
        pass

    def measure(self, candidate, best, timeout_s):
        return Outcome("ok", self.seconds(candidate))


def tasks_of(path, inputs, target=HOST):
    model = load_graph(source_of(path, inputs))
    optimise(model)
    return extract_tasks(model.graph, target)


def test_keys_ignore_weights(tmp_path):
    first, second = (tasks_of(*small_cnn(tmp_path / "m.onnx", seed)) for seed in (1, 2))
    assert len(first) == SMALL_CNN_KERNELS
    assert [task.key for task in first] == [task.key for task in second]


def test_keys_tell_apart_all_that_a_timing_depends_on(monkeypatch):
    relu = Epilogue(steps=(Step(operation="at_least", arguments=("result", 0.0)),))
    four_cores = HOST.hardware.model_copy(update={"cores": 4})
    variants = [
        (SMALL.workload, HOST),
        (SMALL.workload.model_copy(update={"rows": 25}), HOST),
        (SMALL.workload.model_copy(update={"epilogue": relu}), HOST),
        (SMALL.workload, Target(four_cores, threads=2)),
        (SMALL.workload, Target(HOST.hardware.model_copy(update={"cpu": "other"}), 1)),
    ]
    keys = {Task(workload, target, 1).key for workload, target in variants}
    monkeypatch.setattr(DenseTemplate, "version", DenseTemplate.version + 1)
    assert len(keys | {Task(SMALL.workload, HOST, 1).key}) == len(variants) + 1


def test_each_trial_is_stored_before_it_is_reported_and_the_best_is_applied():
    notebook, stored_when_reported = Notebook(), []
    notebook.tuning = lambda summary: stored_when_reported.append(len(notebook.records))

    summary = tune([SMALL], notebook, trials=4)

    assert stored_when_reported == [1, 2, 3, 4]
    assert (summary.trials, summary.tuned, summary.reused, summary.default) == (4, 1, 0, 0)
    assert all(record.status == "ok" and record.seconds > 0 for record in notebook.records)
    choice = apply_history_best([SMALL], notebook)[SMALL.workload]
    assert choice.record == pick_best(notebook.records)
    assert choice.candidate.id == choice.record.config_id


def sabotage(monkeypatch, fault, only=None):
    pack = DenseTemplate.pack

    def faulty(template, weights, knobs):
        packed = pack(template, weights, knobs)
        return fault(packed) if only in (None, knobs) else packed

    monkeypatch.setattr(DenseTemplate, "pack", faulty)


def segfault(_):
    faulthandler.disable()  # Its dump would look like a failure of the suite.
    ctypes.string_at(0)


FAULTS = {
    "wrong": lambda packed: packed * 1.001,
    "crashed": segfault,
    "timeout": lambda _: time.sleep(600),
    "error": lambda _: 1 / 0,
}


@pytest.mark.parametrize("status", FAULTS)
def test_a_faulty_candidate_is_recorded_and_never_wins(status, monkeypatch):
    default, notebook = SMALL.candidates[0], Notebook()
    sabotage(monkeypatch, FAULTS[status], only=default.knobs)
    if status == "timeout":
        monkeypatch.setattr(session, "_TRIAL_TIMEOUT_S", 5)

    tune([SMALL], notebook, trials=3)

    assert [record.status for record in notebook.records] == [status, "ok", "ok"]
    assert apply_history_best([SMALL], notebook)[SMALL.workload].candidate.id != default.id
    del notebook.records[1:]
    assert apply_history_best([SMALL], notebook)[SMALL.workload].candidate.id != default.id


def test_if_every_trial_fails_the_job_fails_with_the_first_cause(monkeypatch):
    sabotage(monkeypatch, FAULTS["error"])
    with pytest.raises(TuneryError, match="division by zero"):
        tune([SMALL], Notebook())


def test_the_budget_ends_a_trial_without_blaming_its_candidate(monkeypatch):
    sabotage(monkeypatch, FAULTS["timeout"])
    notebook = Notebook()
    summary = tune([SMALL], notebook, budget_s=0.5)
    assert (notebook.records, summary.trials, summary.default) == ([], 0, 1)


@pytest.mark.parametrize(
    ("spent", "new_trials"), [(TuningSummary(trials=7), 3), (TuningSummary(seconds=120), 0)]
)
def test_attempts_share_one_budget(spent, new_trials):
    notebook = Notebook()
    summary = tune([SMALL], notebook, SimulatedMachine(), spent, trials=10)
    assert (len(notebook.records), summary.trials) == (new_trials, spent.trials + new_trials)


def test_a_settled_workload_gets_trials_only_for_more_effort_or_force_and_none_twice():
    notebook, machine = Notebook(), SimulatedMachine()
    tune([SMALL], notebook, machine, trials=5)
    notebook.settled_at = [Effort(budget_s=120, trials=5)]

    again = tune([SMALL], notebook, machine, trials=5)
    assert (again.trials, again.reused) == (0, 1)
    assert tune([SMALL], notebook, machine, trials=6).trials == 6
    assert tune([SMALL], notebook, machine, trials=5, force=True).trials == 5
    assert len({record.config_id for record in notebook.records}) == 16


@pytest.mark.parametrize(
    ("options", "plans"),
    [({"trials": 5}, True), ({"trials": 0}, False), ({"trials": 5, "budget_s": 20}, False)],
    ids=["after trials", "no trials", "too short a budget"],
)
def test_a_plan_follows_trials_if_the_budget_has_room_for_it(options, plans):
    slow = Task(Dense(rows=2048, depth=2048, columns=2048), SimulatedMachine.target, calls=2)
    notebook, deadlines = Notebook(), []
    tuning = TuningSession([slow], notebook, TuningOptions(**options), TuningSummary(), False)
    tuning.run(SimulatedMachine(), notebook.tuning, lambda _, deadline: deadlines.append(deadline))
    assert len(deadlines) == plans
    assert all(deadline < time.monotonic() + 1.1 * 120 for deadline in deadlines)


def test_trials_go_where_the_time_goes():
    shapes = {"large": (512, 1), "often": (128, 4), "small": (64, 1)}
    tasks = {
        name: Task(Dense(rows=256, depth=depth, columns=256), SimulatedMachine.target, calls)
        for name, (depth, calls) in shapes.items()
    }
    notebook = Notebook()
    tune(list(tasks.values()), notebook, SimulatedMachine(), trials=40)
    counts = Counter(record.key for record in notebook.records)
    large, often, small = (counts[task.key] for task in tasks.values())
    assert 0 < 3 * small < min(large, often)


def test_the_cost_model_learns_on_one_workload_what_holds_for_another():
    seen, unseen = (
        Task(Dense(rows=n, depth=256, columns=192), SimulatedMachine.target, 1) for n in (200, 330)
    )
    tuner, truth = XgbTuner(), [SimulatedMachine.seconds(c) for c in unseen.candidates]

    def regret():
        return truth[np.argmin(tuner.predict(unseen.candidates))] / min(truth)

    before = regret()
    for candidate in random.Random(0).sample(seen.candidates, 30):
        tuner.learn(candidate, SimulatedMachine.seconds(candidate))
    assert before > 1.5 and math.isclose(regret(), 1, abs_tol=0.05)
