"""Records from other hardware are the first candidates, and nothing more."""

import sys

import pytest

from scripts import ship_records
from tests.compiling import Notebook
from tests.records import EFFORT, plan
from tests.tuning import SimulatedMachine, chosen, tune
from tunery_common.record_files import as_text, read_entries
from tunery_compiler.target import Target
from tunery_compiler.tuning import similar
from tunery_compiler.tuning.tasks import Task

TASK = SimulatedMachine.task()
OTHERS = [candidate for candidate in TASK.candidates[-12:] if candidate != TASK.default]


def best_on(candidate, seconds=1e-9, threads=1, **hardware):
    target = Target(TASK.target.hardware.model_copy(update=hardware), threads)
    return Task(TASK.workload, target, 1).record(
        candidate, status="ok", seconds=seconds, tuner="ga"
    )


@pytest.mark.parametrize("tuner", ["xgb", "ga", "random", "gridsearch"])
def test_the_nearest_hardwares_best_comes_right_after_the_default(tuner):
    stored = [
        best_on(OTHERS[0], level="x86-64-v4"),
        best_on(OTHERS[1], threads=2),
        best_on(OTHERS[2], cpu="Other", l2_bytes=2**21),
        best_on(OTHERS[3], cpu="Other"),
        best_on(OTHERS[4], cpu="Other", seconds=1.0),
    ]
    machine = SimulatedMachine()
    tune([TASK], Notebook(stored), machine, tuner=tuner, trials=5)
    assert machine.measured[:4] == [TASK.default, OTHERS[3], OTHERS[2], OTHERS[1]]
    if tuner == "gridsearch":
        assert machine.measured[4] == next(c for c in TASK.candidates if c != TASK.default)


def test_it_is_measured_before_it_is_trusted():
    notebook = Notebook([best_on(OTHERS[0], cpu="Other")])
    machine = SimulatedMachine(lambda candidate: 1e6 if candidate == TASK.default else 2e6)
    assert tune([TASK], notebook, machine, trials=0).default == 1
    assert chosen(TASK, notebook).record is None

    summary = tune([TASK], notebook, machine, trials=2)

    assert machine.measured == [TASK.default, OTHERS[0]] and summary.reused == 0
    assert chosen(TASK, notebook).candidate == TASK.default


def test_a_kernel_that_does_not_exist_here_gives_way_to_the_next():
    sound = best_on(OTHERS[0], cpu="Other", seconds=1.0)
    odd = sound.model_copy(update={"target": sound.target | {"l2_bytes": "large"}})
    stored = [odd, odd.model_copy(update={"seconds": 0.1, "knobs": {"rows": 100_000}})]
    assert similar.similar_candidates([TASK], Notebook(stored)) == {TASK: [OTHERS[0]]}


def test_an_export_becomes_shipped_records_that_even_the_same_hardware_measures(
    tmp_path, monkeypatch
):
    best = best_on(OTHERS[0]).settled([EFFORT])
    (tmp_path / "export").write_text(as_text([best, best_on(OTHERS[1], seconds=1.0), plan([])]))
    monkeypatch.setattr(similar, "SHIPPED", shipped := tmp_path / "shipped")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "export"), f"--output={shipped}"])
    ship_records.main()
    (record,) = read_entries(shipped)
    assert (record.knobs, record.device, record.settled_at) == (best.knobs, "shipped", [])

    summary = tune([TASK], Notebook(), machine := SimulatedMachine(), trials=2)

    assert machine.measured == [TASK.default, OTHERS[0]] and summary.reused == 0


def test_the_shipped_file_is_as_the_script_leaves_it():
    entries = list(read_entries(similar.SHIPPED))
    assert entries and entries == ship_records.to_ship(entries)
