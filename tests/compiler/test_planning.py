"""Choices made for a whole model."""

import ctypes
import faulthandler
import time

import pytest

import tunery
from tests.compiling import HOST, Notebook, build, source_of
from tests.graphs import Graph, assert_matches_onnxruntime, small_cnn
from tunery.records import Record, is_plan
from tunery_compiler import apply_history_best
from tunery_compiler.building.program import lower_graph
from tunery_compiler.graph import optimise
from tunery_compiler.graph.loading import load_graph
from tunery_compiler.tuning.planning import make_plan, plan_locally
from tunery_compiler.tuning.rehearsal import Rehearsal
from tunery_compiler.tuning.tasks import extract_tasks, plan_key


class Model:
    def __init__(self, path, inputs):
        self.path, self.inputs = path, inputs
        loaded = load_graph(source_of(path, inputs))
        optimise(loaded)
        self.tasks = extract_tasks(loaded.graph, HOST)
        self.key = plan_key(loaded.graph, self.tasks)
        self.program = lower_graph(loaded, HOST)
        self.notebook = Notebook()

    def record(self, candidate, seconds):
        (task,) = self.tasks
        names = {"template": candidate.template.name, "tuner": "xgb", "device": "test"}
        fields = {"key": task.key, "knobs": candidate.knobs, **task.identity, **names}
        self.notebook.add(Record(**fields, status="ok", seconds=seconds))

    def plan_for_real(self):
        deadline = time.monotonic() + 120
        plan_locally(self.key, self.tasks, self.notebook, self.program, self.inputs, 0, deadline)

    @property
    def chosen(self):
        (choice,) = apply_history_best(self.tasks, self.notebook, self.key).values()
        return choice.candidate.id


def product(folder, seed=0, activation="Elu"):
    graph = Graph(seed=seed)
    y = graph.MatMul(graph.input("x", [96, 256]), graph.weights(256, 256))
    return Model(graph.save(folder / "m.onnx", getattr(graph, activation)(y)), graph.values)


@pytest.fixture
def model(tmp_path):
    """Its best record is the second candidate's, and the first is a close call."""
    model = product(tmp_path)
    model.record(model.tasks[0].candidates[0], 1.05)
    model.record(model.tasks[0].candidates[1], 1.0)
    return model


def plan_with(model, kernel_ratios, model_ratio):
    """As if the rival took these shares of the present lineup's time."""

    def rehearse(method, lineups):
        if method == "model_seconds":
            return [[1.0], [model_ratio]]
        (workload,) = lineups[0]
        return [[{workload: 1.0}] * len(kernel_ratios), [{workload: r} for r in kernel_ratios]]

    make_plan(model.key, model.tasks, model.notebook, rehearse)


@pytest.mark.parametrize(
    ("kernel_ratios", "model_ratio", "winner"),
    [
        ([0.9] * 7, 0.95, 0),
        ([0.9] * 7, 1.01, 1),
        ([0.995] * 7, 0.95, 1),
        ([0.5] * 4 + [1.2] * 3, 0.95, 1),
    ],
    ids=["faster", "slower end to end", "no real gain", "unsteady"],
)
def test_a_rival_must_win_clearly_and_end_to_end(model, kernel_ratios, model_ratio, winner):
    plan_with(model, kernel_ratios, model_ratio)
    assert model.chosen == model.tasks[0].candidates[winner].id


def test_a_plan_yields_to_a_better_record(model):
    plan_with(model, [0.9] * 7, 0.95)
    model.record(newer := model.tasks[0].candidates[2], 0.9)
    assert model.chosen == newer.id


def test_a_later_plan_can_undo_an_earlier_one(model):
    for winner in (0, 1):
        plan_with(model, [0.9] * 7, 0.95)
        assert model.chosen == model.tasks[0].candidates[winner].id


def test_a_plan_is_for_one_graph_whatever_its_weights(tmp_path):
    first, retrained, other = product(tmp_path), product(tmp_path, 1), product(tmp_path, 0, "Abs")
    assert is_plan(first.key) and first.key == retrained.key != other.key
    assert first.tasks == other.tasks


def test_a_build_applies_the_plan_and_lists_the_records_it_chose(model, tmp_path):
    plan_with(model, [0.9] * 7, 0.95)
    artifact = build(model.path, model.inputs, tmp_path / "out", model.notebook)
    listed = Record.model_validate_json((artifact / "records.jsonl").read_text())
    assert listed.config_id == model.tasks[0].candidates[0].id
    assert_matches_onnxruntime(tunery.load(artifact).run(model.inputs), model.path, model.inputs)


def test_a_rehearsal_times_every_workload_of_every_lineup(tmp_path):
    model = Model(*small_cnn(tmp_path / "m.onnx"))
    lineups = [{task.workload: task.candidates[n] for task in model.tasks} for n in (0, -1)]
    rehearsal = Rehearsal(model.program, model.inputs)

    by_kernel = rehearsal.kernel_seconds(lineups, 0)

    assert len(by_kernel) == len(rehearsal.model_seconds(lineups, 0)) == 2
    for seconds in (found for rounds in by_kernel for found in rounds):
        assert seconds.keys() == lineups[0].keys() and min(seconds.values()) > 0


def test_a_rehearsal_that_crashes_costs_only_the_plan(model, monkeypatch, caplog):
    def segfault(*_):
        faulthandler.disable()
        ctypes.string_at(0)

    monkeypatch.setattr(Rehearsal, "kernel_seconds", segfault)
    model.plan_for_real()
    assert "crashed" in caplog.text and model.chosen == model.tasks[0].candidates[1].id
