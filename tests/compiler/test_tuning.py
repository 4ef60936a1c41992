"""How a session spends its budget, and what it stores."""

import math
import time
from collections import Counter

import pytest

from tests.compiling import HOST, Notebook, source_of
from tests.graphs import SMALL_CNN_KERNELS, small_cnn
from tests.tuning import SMALL, SimulatedMachine, chosen, segfault, session_after, tune
from tunery.documents import TuningOptions, TuningSummary
from tunery.errors import TuneryError
from tunery_common.record_files import as_line, read_entries
from tunery_common.records import pick_best
from tunery_compiler.importing import import_source
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.measuring import kernel_bench
from tunery_compiler.target import Target
from tunery_compiler.tuning.job import effort_for
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.workloads import Softmax
from tunery_compiler.workloads.epilogue import Epilogue, Step


def bounded(low):
    epilogue = Epilogue(steps=(Step(operation="at_least", arguments=("result", low)),))
    return SMALL.workload.model_copy(update={"epilogue": epilogue})


def settle(notebook, task, **options):
    notebook.add(task.subject.settled([effort_for(task, TuningOptions(**options))]))


def test_keys_ignore_weights(tmp_path):
    first, second = (
        import_source(source_of(*small_cnn(tmp_path / "m.onnx", seed)), HOST).tasks
        for seed in (1, 2)
    )
    assert len(first) == SMALL_CNN_KERNELS
    assert [task.key for task in first] == [task.key for task in second]


def test_keys_tell_apart_all_that_a_timing_depends_on(monkeypatch, tmp_path):
    def on(threads=1, **changes):
        return Target(HOST.hardware.model_copy(update=changes), threads)

    variants = [
        (SMALL.workload, HOST),
        (SMALL.workload.model_copy(update={"rows": 25}), HOST),
        *((bounded(low), HOST) for low in (0.0, math.inf, -math.inf)),
        (SMALL.workload, on(threads=2, cores=4)),
        (SMALL.workload, on(cpu="other")),
        (SMALL.workload, on(level="x86-64")),
        (SMALL.workload, on(l2_bytes=1)),
    ]
    subjects = [Task(workload, target, 1).subject for workload, target in variants]
    monkeypatch.setattr("tunery_compiler.tuning.tasks.tvm_version", lambda: "another")
    subjects.append(Task(SMALL.workload, HOST, 1).subject)

    assert len({subject.key for subject in subjects}) == len(subjects)
    (tmp_path / "f").write_text("".join(map(as_line, subjects)))
    assert list(read_entries(tmp_path / "f")) == subjects


def test_a_new_version_of_a_template_retires_its_records_and_is_tuned(monkeypatch):
    notebook = Notebook()
    tune([SMALL], notebook, SimulatedMachine(), trials=5)
    settle(notebook, SMALL, trials=5)
    monkeypatch.setattr(DenseTemplate, "version", DenseTemplate.version + 1)
    task, machine = Task(SMALL.workload, HOST, 1), SimulatedMachine()

    assert chosen(task, notebook).record is None
    assert tune([task], notebook, machine, trials=5).trials == 5
    assert machine.measured[0] == task.default


@pytest.mark.parametrize(
    "changes",
    [
        {"knobs": SMALL.default.knobs | {"rows": 100_000}},
        {"knobs": SMALL.default.knobs | {"more": 1}},
        {"knobs": {}},
        {"template": "uninstalled"},
        {"template": "metaschedule", "template_version": 1},
    ],
)
def test_a_record_of_no_known_kernel_is_passed_over(changes):
    sound = SMALL.record(SMALL.candidates[3], status="ok", seconds=1.0, tuner="xgb")
    notebook = Notebook([sound, sound.model_copy(update={"seconds": 0.1, **changes})])
    assert chosen(SMALL, notebook).record == sound
    assert tune([SMALL], notebook, SimulatedMachine(), trials=8).trials == 8


def test_each_trial_is_stored_before_it_is_reported_and_the_best_is_applied():
    notebook, stored_when_reported = Notebook(), []
    notebook.tuning = lambda summary: stored_when_reported.append(len(notebook.records))

    summary = tune([SMALL], notebook, trials=4)

    assert stored_when_reported == [1, 2, 3, 4]
    assert (summary.trials, summary.tuned, summary.reused, summary.default) == (4, 1, 0, 0)
    assert all(record.status == "ok" and record.seconds > 0 for record in notebook.records)
    choice = chosen(SMALL, notebook)
    assert choice.record == pick_best(notebook.records)
    assert choice.candidate.id == choice.record.config_id


def sabotage(monkeypatch, fault, only=None):
    pack = DenseTemplate.pack

    def faulty(template, weights, knobs):
        packed = pack(template, weights, knobs)
        return fault(packed) if only in (None, knobs) else packed

    monkeypatch.setattr(DenseTemplate, "pack", faulty)


FAULTS = {
    "wrong": lambda packed: packed * 1.001,
    "crashed": segfault,
    "timeout": lambda _: time.sleep(600),
    "error": lambda _: 1 / 0,
}


@pytest.mark.parametrize("status", FAULTS)
def test_a_faulty_candidate_is_recorded_and_never_wins(status, monkeypatch):
    notebook = Notebook()
    sabotage(monkeypatch, FAULTS[status], only=SMALL.default.knobs)

    tune([SMALL], notebook, trials=3, timeout=4 if status == "timeout" else None)

    assert [record.status for record in notebook.records] == [status, "ok", "ok"]
    assert chosen(SMALL, notebook).candidate != SMALL.default
    fallback = chosen(SMALL, Notebook(notebook.records[:1]))
    assert (fallback.candidate == SMALL.default) == (status == "timeout")


def test_a_kernel_that_is_right_only_once_is_wrong(monkeypatch):
    load = kernel_bench.load_kernel

    def once(*arguments):
        calls = iter([load(*arguments)])
        return lambda *tensors: next(calls, lambda *_: None)(*tensors)

    monkeypatch.setattr(kernel_bench, "load_kernel", once)
    with pytest.raises(TuneryError, match="output is off"):
        tune([SMALL], Notebook(), trials=1)


@pytest.mark.parametrize("status", ["wrong", "crashed"])
def test_a_stored_best_that_fails_here_loses_its_place_and_blames_no_other(status, monkeypatch):
    notebook = Notebook([SMALL.record(SMALL.default, status="ok", seconds=1e-9, tuner="xgb")])
    sabotage(monkeypatch, FAULTS[status], only=SMALL.default.knobs)
    tune([SMALL], notebook, trials=2)
    assert [record.status for record in notebook.records] == [status, "ok", "ok"]


def test_a_stored_best_outlives_an_error_that_may_be_the_machines(monkeypatch):
    stored = SMALL.record(SMALL.default, status="ok", seconds=1e-6, tuner="xgb")
    notebook = Notebook([stored])
    sabotage(monkeypatch, FAULTS["error"])
    assert tune([SMALL], notebook, trials=2).trials == 0
    assert notebook.records == [stored]


@pytest.mark.parametrize("tuner", ["xgb", "ga"])
def test_if_every_trial_fails_the_job_fails_with_the_first_cause(monkeypatch, tuner):
    sabotage(monkeypatch, FAULTS["wrong"])
    sabotage(monkeypatch, FAULTS["error"], only=SMALL.default.knobs)
    with pytest.raises(TuneryError, match="The first: division by zero"):
        tune([SMALL], Notebook(), tuner=tuner, trials=3)


def test_too_short_a_timeout_fails_one_job_and_spoils_no_candidate():
    notebook = Notebook()
    for _ in range(2):
        with pytest.raises(TuneryError, match=r"over 0\.0001 s"):
            tune([SMALL], notebook, trials=2, timeout=1e-4, tuner="gridsearch")
    assert [record.status for record in notebook.records] == ["timeout"] * 4

    tune([SMALL], notebook, trials=1)

    assert chosen(SMALL, notebook).record.config_id == SMALL.default.id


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


def test_a_settled_workload_gets_trials_only_for_more_effort_or_force():
    notebook, machine = Notebook(), SimulatedMachine()
    tune([SMALL], notebook, machine, trials=5)
    settle(notebook, SMALL, trials=5)

    again = tune([SMALL], notebook, machine, trials=5)
    assert (again.trials, again.reused) == (0, 1)
    assert tune([SMALL], notebook, machine, trials=6).trials == 6
    assert tune([SMALL], notebook, machine, trials=5, force=True).trials == 5
    assert len(set(machine.measured)) == 16


def test_a_model_that_shares_workloads_tunes_only_the_others():
    notebook, machine, other = Notebook(), SimulatedMachine(), SimulatedMachine.task()
    settle(notebook, SMALL)
    summary = tune([SMALL, other], notebook, machine, trials=6)
    assert (summary.reused, summary.tuned) == (1, 1)
    assert {candidate.template.workload for candidate in machine.measured} == {other.workload}


def test_what_a_job_on_other_cores_measures_meanwhile_is_not_measured_again():
    notebook, machine = Notebook(), SimulatedMachine(batch_size=4)

    def elsewhere(candidates, timeout_s):
        if len(candidates) > 1:
            notebook.add(SMALL.record(candidates[-1], status="ok", seconds=1.0, tuner="ga"))

    machine.prepare = elsewhere
    assert tune([SMALL], notebook, machine, trials=9).trials == 9
    theirs = {record.config_id for record in notebook.records if record.tuner == "ga"}
    assert theirs and not theirs & {candidate.id for candidate in machine.measured}


@pytest.mark.parametrize("batch_size", [1, 6])
def test_early_stopping_counts_trials_since_the_last_gain(batch_size):
    task = SimulatedMachine.task()
    gain = [c for c in task.candidates if c != task.default][2]
    machine = SimulatedMachine(lambda candidate: 1 if candidate == gain else 2, batch_size)
    summary = tune([task], Notebook(), machine, tuner="gridsearch", early_stopping=5)
    assert machine.measured.index(gain) == 3 and summary.trials == 4 + 5


def test_only_the_named_operators_are_tuned():
    notebook, softmax = Notebook(), Task(Softmax(rows=64, channels=64), HOST, calls=1000)
    summary = tune([softmax, SMALL], notebook, SimulatedMachine(), trials=4, ops=["nn.dense"])
    assert {record.key for record in notebook.records} == {SMALL.key}
    assert (summary.tuned, summary.default) == (1, 1)


@pytest.mark.parametrize(
    ("options", "plans"),
    [({"trials": 5}, True), ({"trials": 0}, False), ({"trials": 5, "budget_s": 20}, False)],
    ids=["after trials", "no trials", "too short a budget"],
)
def test_a_plan_follows_trials_if_the_budget_has_room_for_it(options, plans):
    slow = SimulatedMachine.task(2048, 2048, 2048, calls=2)
    session = session_after([slow], Notebook(), SimulatedMachine(), wants_plan=True, **options)
    assert session.has_time_for_plan == plans
    if plans:
        with session.planning() as budget:
            assert 0 < budget.left_s < 1.1 * 120


def test_trials_go_where_the_time_goes():
    shapes = {"large": (512, 1), "often": (128, 4), "small": (64, 1)}
    tasks = [SimulatedMachine.task(256, depth, 256, calls) for depth, calls in shapes.values()]
    notebook = Notebook()
    tune(tasks, notebook, SimulatedMachine(), trials=40)
    counts = Counter(record.key for record in notebook.records)
    large, often, small = (counts[task.key] for task in tasks)
    assert 0 < 3 * small < min(large, often)
