"""Choices made for a whole model."""

from types import SimpleNamespace

import pytest

import tunery
from tests.compiling import HOST, Notebook, build, source_of
from tests.graphs import Graph, assert_matches_onnxruntime, small_cnn
from tests.tuning import segfault
from tunery_common.records import Record, is_plan
from tunery_compiler.importing import import_source
from tunery_compiler.measuring.model_bench import ModelBench
from tunery_compiler.measuring.model_timer import LocalModelTimer
from tunery_compiler.measuring.timing import Rounds
from tunery_compiler.tuning import driver
from tunery_compiler.tuning.planning import keep_earlier_unless_beaten, make_plan
from tunery_compiler.tuning.records.history import ModelHistory


class Model:
    def __init__(self, path, inputs):
        self.path, self.inputs = path, inputs
        self.imported = import_source(source_of(path, inputs), HOST)
        self.tasks, self.program = self.imported.tasks, self.imported.program
        self.key = self.imported.plan_subject.key
        self.ranked = sorted(self.tasks[0].candidates, key=lambda candidate: candidate.cycles)
        self.notebook = Notebook()

    def record(self, candidate, seconds):
        (task,) = self.tasks
        self.notebook.add(task.record(candidate, status="ok", seconds=seconds, tuner="xgb"))

    def store(self, plan):
        if plan:
            self.notebook.add(plan)

    @property
    def history(self):
        return ModelHistory(self.imported, self.notebook)

    @property
    def chosen(self):
        (choice,) = self.history.choices().values()
        return choice.candidate.id


def product(folder, seed=0, activation="Elu"):
    graph = Graph(seed=seed)
    y = graph.MatMul(graph.input("x", [96, 256]), graph.weights(256, 256))
    return Model(graph.save(folder / "m.onnx", getattr(graph, activation)(y)), graph.values)


@pytest.fixture
def model(tmp_path):
    """Its best record is the second candidate's, and the first is a close call."""
    model = product(tmp_path)
    model.record(model.ranked[0], 1.05)
    model.record(model.ranked[1], 1.0)
    return model


def plan_with(model, kernel_ratios, model_ratios=(0.95,) * 7):
    """As if the rival took these shares of the present selection's time."""

    def kernel_seconds(selections, _):
        (workload,) = selections[0]
        return [[{workload: 1.0}] * len(kernel_ratios), [{workload: r} for r in kernel_ratios]]

    timer = SimpleNamespace(
        kernel_seconds=kernel_seconds,
        model_seconds=lambda *_: [[1.0] * 7, model_ratios],
        device="here",
    )
    model.store(make_plan(model.history, timer, None))


@pytest.mark.parametrize(
    ("kernel_ratios", "model_ratios", "winner"),
    [
        ([0.9] * 7, [0.95] * 7, 0),
        ([0.9] * 7, [1.01] * 7, 1),
        ([0.9] * 7, [0.95] * 4 + [1.05] * 3, 1),
        ([0.995] * 7, [0.95] * 7, 1),
        ([0.5] * 4 + [1.2] * 3, [0.95] * 7, 1),
    ],
    ids=["faster", "slower end to end", "a tie end to end", "no real gain", "unsteady"],
)
def test_a_rival_must_win_clearly_and_end_to_end(model, kernel_ratios, model_ratios, winner):
    plan_with(model, kernel_ratios, model_ratios)
    assert model.chosen == model.ranked[winner].id


def test_a_plan_yields_to_a_better_record(model):
    plan_with(model, [0.9] * 7)
    model.record(newer := model.ranked[2], 0.9)
    assert model.chosen == newer.id


def test_a_later_plan_can_undo_an_earlier_one(model):
    for winner in (0, 1, 0):
        plan_with(model, [0.9] * 7)
        assert model.chosen == model.ranked[winner].id


@pytest.mark.parametrize("had_a_plan", [False, True])
@pytest.mark.parametrize(
    ("wins", "losses", "is_kept"),
    [(7, 0, True), (6, 1, True), (40, 20, True), (0, 7, False), (4, 3, False), (33, 27, False)],
)
def test_new_winners_must_make_the_whole_model_faster(model, wins, losses, is_kept, had_a_plan):
    if had_a_plan:
        plan_with(model, [0.9] * 7)
    earlier, old = model.history.selection(), model.chosen
    model.record(new := model.ranked[2], 0.5)

    def model_seconds(selections, _):
        new_s, old_s = [0.9] * wins + [1.1] * losses, [1.0] * (wins + losses)
        return [new_s if new in selection.values() else old_s for selection in selections]

    timer = SimpleNamespace(model_seconds=model_seconds, device="here")
    model.store(keep_earlier_unless_beaten(earlier, model.history, timer, None))

    assert model.chosen == (new.id if is_kept else old)


def test_a_job_that_improves_on_records_compares_the_whole_model(model, monkeypatch, tmp_path):
    """Every trial seems to win, and the model is slower with any of them."""
    old = model.chosen

    def model_seconds(_, selections, __):
        return [[1.0 if old in [c.id for c in each.values()] else 2.0] * 7 for each in selections]

    monkeypatch.setattr("tunery_compiler.measuring.timing.ratio", lambda *_: 0.5)
    monkeypatch.setattr(LocalModelTimer, "model_seconds", model_seconds)
    monkeypatch.setattr(driver, "make_plan", lambda *_: None)

    artifact = build(model.path, model.inputs, tmp_path / "out", model.notebook, trials=2)

    assert model.history.best[model.tasks[0]].candidate.id != old
    assert Record.model_validate_json((artifact / "records.jsonl").read_text()).config_id == old


def test_a_plan_is_for_one_graph_whatever_its_weights(tmp_path):
    first, retrained, other = product(tmp_path), product(tmp_path, 1), product(tmp_path, 0, "Abs")
    assert is_plan(first.key) and first.key == retrained.key != other.key
    assert first.tasks == other.tasks


def test_a_build_applies_the_plan_and_lists_the_records_it_chose(model, tmp_path):
    plan_with(model, [0.9] * 7)
    artifact = build(model.path, model.inputs, tmp_path / "out", model.notebook)
    listed = Record.model_validate_json((artifact / "records.jsonl").read_text())
    assert listed.config_id == model.ranked[0].id
    assert_matches_onnxruntime(tunery.load(artifact).run(model.inputs), model.path, model.inputs)


def test_every_workload_of_every_selection_is_timed_within_the_model(tmp_path):
    model = Model(*small_cnn(tmp_path / "m.onnx"))
    selections = [{task.workload: task.candidates[n] for task in model.tasks} for n in (0, -1)]
    bench, few = ModelBench(model.program, [model.inputs]), Rounds(7, 60, duration_s=0)

    by_kernel = bench.kernel_seconds(selections, few)

    assert len(by_kernel) == len(bench.model_seconds(selections, few)) == 2
    for seconds in (found for rounds in by_kernel for found in rounds):
        assert seconds.keys() == selections[0].keys() and min(seconds.values()) > 0


def test_a_crash_while_planning_costs_only_the_plan(monkeypatch, caplog, tmp_path):
    model = product(tmp_path)
    model.record(model.ranked[0], 0.00105)
    model.record(model.ranked[1], 0.001)
    monkeypatch.setattr("tunery_compiler.measuring.timing.ratio", lambda *_: 1.5)
    monkeypatch.setattr(ModelBench, "kernel_seconds", segfault)

    build(model.path, model.inputs, tmp_path / "out", model.notebook, trials=1)

    assert "crashed" in caplog.text and model.chosen == model.ranked[1].id
    assert model.notebook.verdict.status == "passed"
