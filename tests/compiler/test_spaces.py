"""A template's space: what it holds, and that a tuner need not list it."""

import itertools
import math
import random
from collections import Counter

import pytest

from tests.compiling import Notebook
from tests.kernels import any_x86
from tests.tuning import SMALL, SimulatedMachine, chosen, tune
from tests.workloads import FLOAT_TEMPLATES, workload_for
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.kernels.space import Grid, Knob, ListedSpace
from tunery_compiler.tuning.tasks import Task

# A `b` above `a` and at most 4, so that an `a` of 4 leads nowhere.
TRIANGLE = Grid(
    Knob("a", [4, 1, 2, 3]),
    Knob("b", lambda knobs: range(knobs["a"] + 1, 5), given=["a"]),
    Knob("c", [0, 1]),
)


def test_a_grid_holds_the_combinations_that_its_knobs_allow():
    combinations = itertools.product([4, 1, 2, 3], range(5), [0, 1])
    assert list(TRIANGLE) == [{"a": a, "b": b, "c": c} for a, b, c in combinations if b > a]
    for other in ({"a": 2, "b": 2, "c": 0}, {"a": 1, "b": 2}, TRIANGLE[0] | {"d": 0}, None):
        assert other not in TRIANGLE
    assert TRIANGLE.nearest({"a": 9, "c": 1, "d": 5}) == {"a": 3, "b": 4, "c": 1}


def test_a_step_moves_one_knob_and_later_ones_follow():
    steps = [(2, 3, 0), (1, 3, 0), (1, 2, 1)]
    assert TRIANGLE.neighbours(TRIANGLE[0]) == [dict(zip("abc", s, strict=True)) for s in steps]
    listed = ListedSpace(TRIANGLE)
    steps = [(1, 2, 1), (1, 3, 0), (1, 4, 0)]
    assert listed.neighbours(listed[0]) == [dict(zip("abc", s, strict=True)) for s in steps]
    assert listed.nearest({"a": 3, "c": 1}) == {"a": 3, "b": 4, "c": 1}


def test_samples_are_uniform_although_branches_differ_in_size():
    draw = random.Random(0)
    counts = Counter(str(TRIANGLE.sample(draw)) for _ in range(6000))
    assert len(counts) == 12 and all(400 < count < 600 for count in counts.values())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", [template.name for template in FLOAT_TEMPLATES])
def test_candidates_are_counted_indexed_and_found_as_in_a_list(name, seed):
    draw = random.Random(f"{name}{seed}")
    task = Task(workload_for(name, draw), any_x86(draw, seed), 1)
    lazy, listed = task.candidates, list(task.candidates)

    assert len(lazy) == len(set(listed)) and lazy[::-7] == listed[::-7] and lazy[-1] == listed[-1]
    assert task.default == min(listed, key=lambda candidate: candidate.cycles)
    for candidate in draw.choices(listed, k=5):
        assert candidate in lazy and set(candidate.neighbours()) <= set(listed) - {candidate}
    with pytest.raises(IndexError):
        lazy[len(listed)]


def test_a_new_knob_at_its_default_leaves_stored_records_valid(monkeypatch):
    stored = SMALL.record(SMALL.candidates[3], status="ok", seconds=1.0, tuner="xgb")
    space, estimate, count = DenseTemplate.space, DenseTemplate.estimate, len(SMALL.candidates)
    new = Knob("stages", (1, 2, 3), default=2)
    monkeypatch.setattr(DenseTemplate, "space", lambda self: Grid(*space(self).knobs, new))
    monkeypatch.setattr(DenseTemplate, "estimate", lambda t, k: estimate(t, k) * k["stages"])
    task = Task(SMALL.workload, SMALL.target, 1)

    choice = chosen(task, Notebook([stored]))

    assert len(task.candidates) == 3 * count and choice.record == stored
    assert choice.candidate.id == stored.config_id
    assert choice.candidate.cycles == 2 * estimate(task.templates[0], stored.knobs)
    assert {each.knobs.get("stages") for each in choice.candidate.neighbours()} == {None, 1, 3}


def distance(knobs, goal):
    return sum(abs(value - goal) for value in knobs.values())


@pytest.mark.parametrize("tuner", ["xgb", "ga", "random", "gridsearch"])
def test_a_space_too_large_to_list_has_a_default_and_is_tuned(tuner, monkeypatch):
    names = ["rows", "vectors", "block", *"abcdefghi"]
    knobs = [Knob(name, range(1, 11)) for name in names]
    monkeypatch.setattr(DenseTemplate, "space", lambda _: Grid(*knobs))
    monkeypatch.setattr(DenseTemplate, "estimate", lambda _, knobs: 100 + distance(knobs, 7))
    task = SimulatedMachine.task(rows=77)
    machine, notebook = SimulatedMachine(lambda c: 1 + distance(c.knobs, 6)), Notebook()

    tune([task], notebook, machine, tuner=tuner, trials=24)

    assert len(task.candidates) == math.prod(len(knob.values) for knob in knobs) == 10**12
    assert task.default.knobs == dict.fromkeys(names, 7) and len(set(machine.measured)) == 24
    assert tuner != "xgb" or chosen(task, notebook).candidate != task.default
    failed = Notebook([task.record(task.default, status="wrong", tuner=tuner)])
    assert chosen(task, failed).candidate in task.default.neighbours()
