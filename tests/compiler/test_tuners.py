"""What all tuners promise, and what tells each from the others."""

import math
import random
import statistics

import numpy as np
import pytest

from tests.compiling import Notebook
from tests.tuning import SMALL, SimulatedMachine, segfault, surprising, tune
from tests.workloads import FLOAT_TEMPLATES, workload_for
from tunery.documents import TuningOptions
from tunery.errors import TuneryError
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.target import Target
from tunery_compiler.tuning.search import Measurement
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.tuning.tuners import metaschedule
from tunery_compiler.tuning.tuners.cost_model import CostModel
from tunery_compiler.tuning.tuners.uniform import RandomTuner

LISTING = ["xgb", "ga", "random", "gridsearch"]
TASK = SimulatedMachine.task()


def proposals(tuner, trials, cycles=surprising, task=TASK, notebook=None, **options):
    machine, options = SimulatedMachine(cycles), {"early_stopping": 10**6} | options
    tune([task], notebook or Notebook(), machine, tuner=tuner, trials=trials, **options)
    return machine.measured


def reversed_rule(candidate):
    return 1e12 / surprising(candidate)


@pytest.mark.parametrize("tuner", LISTING)
def test_jobs_together_measure_the_default_first_and_each_candidate_once(tuner):
    task, notebook = SimulatedMachine.task(rows=8, columns=16), Notebook()
    measured = [c for n in (7, 7, 10**6) for c in proposals(tuner, n, task=task, notebook=notebook)]
    assert measured[0] == task.default and len(task.candidates) > 14
    assert sorted(c.id for c in measured) == sorted(c.id for c in task.candidates)
    assert {record.tuner for record in notebook.records} == {tuner}


@pytest.mark.parametrize(
    ("tuner", "heeds_seed", "heeds_times", "heeds_other_workloads"),
    [
        ("gridsearch", False, False, False),
        ("random", True, False, False),
        ("ga", True, True, False),
        ("xgb", True, True, True),
    ],
)
def test_what_each_tuner_heeds(tuner, heeds_seed, heeds_times, heeds_other_workloads):
    plain, store = proposals(tuner, 20), Notebook()
    proposals("random", 40, task=SimulatedMachine.task(rows=330), notebook=store)

    assert proposals(tuner, 20) == plain
    assert (proposals(tuner, 20, seed=1) != plain) == heeds_seed
    assert (proposals(tuner, 20, reversed_rule) != plain) == heeds_times
    assert (proposals(tuner, 20, notebook=store) != plain) == heeds_other_workloads


def test_gridsearch_walks_the_space_in_order():
    assert proposals("gridsearch", 30)[1:] == [c for c in TASK.candidates if c != TASK.default][:29]


def test_random_favours_no_part_of_the_space():
    drawn = [c for seed in range(12) for c in proposals("random", 21, seed=seed)[1:]]
    places = [TASK.candidates.index(candidate) / len(TASK.candidates) for candidate in drawn]
    assert min(np.histogram(places, bins=4, range=(0, 1))[0]) > 0.17 * len(places)


def test_ga_breeds_the_knobs_of_the_fastest():
    """Each knob that differs from a goal's costs time, and the estimates are no help."""
    goal = max(TASK.candidates, key=lambda candidate: candidate.cycles).knobs

    def distance(candidate):
        return sum(value != goal[name] for name, value in candidate.knobs.items())

    def late_distance(tuner):
        runs = (proposals(tuner, 36, lambda c: 1 + distance(c), seed=seed) for seed in range(20))
        return statistics.mean(distance(candidate) for run in runs for candidate in run[18:])

    assert late_distance("ga") < 0.75 * late_distance("random")


@pytest.mark.parametrize("loss", ["reg", "rank"])
def test_xgb_needs_fewer_trials_with_a_store_of_other_workloads(loss):
    def needed(store, task=TASK):
        near = 1.05 * min(map(surprising, task.candidates))
        measured = proposals("xgb", 60, task=task, notebook=store, loss_type=loss)
        return next(n for n, c in enumerate(measured, 1) if surprising(c) <= near)

    store = Notebook()
    for rows in (120, 330):
        proposals("random", 60, task=SimulatedMachine.task(rows=rows), notebook=store)

    assert 2 * needed(store) <= needed(Notebook())


def test_xgb_learns_nothing_from_other_hardware_threads_or_versions():
    other, store = SimulatedMachine.task(rows=330), Notebook()
    hardware = other.target.hardware.model_copy(update={"cores": 4})
    for target in (Target(hardware.model_copy(update={"cpu": "x"}), 1), Target(hardware, 2)):
        proposals("random", 40, task=Task(other.workload, target, 1), notebook=store)
    proposals("random", 40, task=other, notebook=(ours := Notebook()))
    for record in ours.records:
        store.add(record.model_copy(update={"template_version": 0}))
        store.add(record.model_copy(update={"key": "older", "versions": {"tvm": "0.1"}}))
        store.add(record.model_copy(update={"key": "odd", "workload": {"operator": "dense"}}))

    assert proposals("xgb", 12, notebook=store) == proposals("xgb", 12)


def test_the_rank_loss_heeds_only_the_order_of_times():
    def predictions(loss, power):
        results = [Measurement(c, surprising(c) ** power) for c in TASK.candidates[::3]]
        return CostModel(TuningOptions(loss_type=loss), [results], 25).predict(TASK.candidates)

    assert predictions("rank", 1) == pytest.approx(predictions("rank", 2))
    assert predictions("reg", 1) != pytest.approx(predictions("reg", 2), abs=0.05)


def test_metaschedule_measures_traces_outside_the_templates_and_resumes():
    notebook = Notebook()
    for _ in range(2):
        assert tune([SMALL], notebook, tuner="metaschedule", trials=4).trials == 4

    default, *traces = notebook.records
    assert default.config_id == SMALL.default.id and len(traces) == 7
    assert {(r.template, r.tuner, r.status) for r in traces} == {("metaschedule",) * 2 + ("ok",)}
    assert all(SMALL.candidate_of(record) and not SMALL.listed(record) for record in traces)


def wider_is_faster(candidate):
    """By the innermost tile of a trace's columns."""
    return 1e6 / candidate.knobs.get("tile1.3", 1)


def test_metaschedule_makes_the_same_choices_from_the_same_seed():
    def choices(trials, seed):
        return [c.id for c in proposals("metaschedule", trials, wider_is_faster, seed=seed)]

    plain = choices(25, seed=0)
    assert len(plain) == 25 and choices(25, seed=0) == plain
    assert choices(9, seed=1) != plain[:9]


def test_metaschedule_evolves_towards_what_its_stored_traces_reward():
    notebook = Notebook()
    first = proposals("metaschedule", 32, wider_is_faster, notebook=notebook)
    resumed = proposals("metaschedule", 8, wider_is_faster, notebook=notebook)

    def typical(candidates):
        return statistics.mean(math.log(wider_is_faster(candidate)) for candidate in candidates)

    assert typical(resumed) < typical(first[1:17]) - math.log(2)


@pytest.mark.parametrize("name", [template.name for template in FLOAT_TEMPLATES])
def test_metaschedule_finds_traces_for_every_kind_of_workload(name):
    template = AutoScheduleTemplate(workload_for(name, random.Random(name)), TASK.target)
    found = metaschedule.Evolution(0).round(template, [], seed=1)
    assert found and all(map(template.admits, found))


def test_metaschedule_goes_on_while_its_traces_gain_on_each_other():
    slower = iter([1, *range(200, 0, -10)])
    assert len(proposals("metaschedule", 8, lambda _: next(slower), early_stopping=3)) == 8


def test_a_crash_of_metaschedule_costs_only_its_trials(monkeypatch, caplog):
    monkeypatch.setattr(metaschedule.Evolution, "round", segfault)
    assert proposals("metaschedule", 5) == [TASK.default] and "crashed" in caplog.text


@pytest.mark.parametrize(
    "propose",
    [
        lambda _, search: 1 / 0,
        lambda _, search: "a string",
        lambda _, search: search.task.default,
        lambda _, search: SMALL.candidates[1],
        lambda _, search: Candidate(search.task.templates[0], {"rows": 99}),
    ],
    ids=["raises", "no candidate", "repeats", "another workload's", "outside the space"],
)
def test_a_faulty_tuner_is_named(propose, monkeypatch):
    monkeypatch.setattr(RandomTuner, "propose", propose)
    with pytest.raises(TuneryError, match="The tuner 'random' failed"):
        proposals("random", 3)
