from dataclasses import replace

import numpy as np
import onnx
import psutil
import pytest
from onnx import helper

from tests.compiling import Notebook, packed, source_of, unverified
from tests.graphs import Graph
from tunery import InputError
from tunery.arrays import read_npz, write_npz
from tunery.client.gates import Gates
from tunery_cli.bench import bench_artifact
from tunery_common.limits import Limits
from tunery_compiler import import_model
from tunery_compiler.frontend.endless_loops import loop_limit
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.measuring.loop_check import require_loops_to_end
from tunery_compiler.verification.reference import reference_case

SHORT = Limits(loop_s=0.2)


def always(g, x, count="", name="spin"):
    body = g.loop_body(lambda _, going, x: [going, g.Sin(x)], "float32")
    return g.Loop(count, True, x, body=body, name=name)


def by_data(g, x, count="", name="spin"):
    """It goes on while a sine is below 2."""

    def step(_, going, x):
        return [g.Less(g.ReduceMax(y := g.Sin(x), keepdims=0), 2.0), y]

    return g.Loop(count, True, x, body=g.loop_body(step, "float32"), name=name)


def nested(g, x, inner, count=3):
    body = g.loop_body(lambda _, going, x: [going, inner(g, x)], "float32")
    return g.Loop(count, True, x, body=body, name="outer")


def in_branch(g, x, inner, bound):
    taken = g.Less(g.ReduceMax(x, keepdims=0), bound)
    branches = g.body(lambda: [inner(g, x)]), g.body(lambda: [g.Neg(x)])
    return g.If(taken, then_branch=branches[0], else_branch=branches[1])


def counting(g, x, end, step=1):
    def body(_, going, n, x):
        return [g.Less(after := g.Add(n, step), end), after, g.Sin(x)]

    return g.Loop(
        "", True, 0, x, body=g.loop_body(body, "int64", "float32"), outputs=2, name="spin"
    )[1]


def doing_nothing(g, x):
    body = g.loop_body(lambda _, going, x: [going, x], "float32")
    del body.node[:], body.output[:]
    body.output.extend(body.input[1:])
    return g.Loop("", g.input("go", [], "bool", values=True), x, body=body, name="spin")


def source_with(folder, write, limits=SHORT):
    g = Graph()
    path = g.save(folder / "m.onnx", write(g, g.input("x", [4])))
    write_npz(folder / "x.npz", g.values)
    return source_of(path, g.values, sample_inputs=folder / "x.npz", limits=limits)


def assert_refused(action, *words):
    with pytest.raises(InputError) as caught:
        action()
    assert caught.value.code == "endless_loop"
    assert all(word in caught.value.message for word in words), caught.value.message


PLAINLY_ENDLESS = {
    "no count": always,
    "a huge count": lambda g, x: always(g, x, 2**63 - 1),
    "constant": lambda g, x: g.Add(x, always(g, np.ones(4, np.float32))),
    "nested": lambda g, x: nested(g, x, always),
    "in a branch that is not taken": lambda g, x: in_branch(g, x, always, -100.0),
}
ENDLESS_IN_A_RUN = {
    "by data": by_data,
    "by constants": lambda g, x: g.Add(x, by_data(g, np.ones(4, np.float32))),
    "a count of a billion": lambda g, x: always(g, x, 10**9),
    "a count that is an input": lambda g, x: always(g, x, g.input("n", [], "int64", values=2**60)),
    "counts that multiply": lambda g, x: nested(g, x, lambda g, x: always(g, x, 10**5), 10**5),
    "a counter that goes the wrong way": lambda g, x: counting(g, x, 10, step=-1),
    "nested": lambda g, x: nested(g, x, by_data),
    "in a branch": lambda g, x: in_branch(g, x, by_data, 100.0),
    "unread": lambda g, x: by_data(g, x) and g.Neg(x),
    "with an empty body": doing_nothing,
}


@pytest.mark.parametrize("case", PLAINLY_ENDLESS)
def test_a_loop_that_cannot_end_is_refused_without_a_run(tmp_path, case):
    source = source_with(tmp_path, PLAINLY_ENDLESS[case])
    assert_refused(lambda: load_graph(source), "Loop node 'spin' would never end")


@pytest.mark.parametrize("case", ENDLESS_IN_A_RUN)
def test_a_loop_that_does_not_end_fails_before_tuning(tmp_path, case):
    source, notebook = source_with(tmp_path, ENDLESS_IN_A_RUN[case]), Notebook()
    assert_refused(lambda: packed(source, tmp_path / "out", notebook), "'spin'", "MAX_LOOP_S")
    assert notebook.stages == ["importing"]


def test_the_loop_that_runs_is_named_and_not_another(tmp_path):
    def write(g, x):
        ended = g.Loop("", False, x, body=g.loop_body(lambda _, c, x: [c, x], "float32"), name="a")
        return by_data(g, ended)

    source = source_with(tmp_path, write)
    assert_refused(lambda: reference_case(source), "Loop node 'spin' had not ended")


@pytest.mark.parametrize(("name", "shown"), [("spin", "Loop node 'spin"), ("", "Loop node")])
def test_a_loop_in_a_function_is_named(tmp_path, name, shown):
    source = source_with(tmp_path, by_data)
    model = onnx.load(source.model)
    graph = model.graph
    graph.node[0].name = name
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    members, opsets = [*constants, *graph.node], model.opset_import
    model.functions.append(helper.make_function("own", "F", ["x"], ["spin"], members, opsets))
    del graph.node[:], graph.initializer[:]
    graph.node.append(helper.make_node("F", ["x"], ["spin"], domain="own"))
    model.opset_import.append(helper.make_opsetid("own", 1))
    onnx.save(model, source.model)
    assert_refused(lambda: reference_case(source), shown)


def test_sample_outputs_hide_no_endless_loop(tmp_path):
    write_npz(tmp_path / "y.npz", {"spin": np.zeros(4, np.float32)})
    source = replace(source_with(tmp_path, by_data), sample_outputs=tmp_path / "y.npz")
    assert_refused(lambda: reference_case(source), "'spin'")


def test_a_loop_that_stacks_its_results_is_stopped_before_memory_runs_out(tmp_path):
    def write(g, x):
        def step(_, going, x):
            return [g.Less(g.ReduceMax(x, keepdims=0), 100.0), x, g.Tile(x, [2**12])]

        return g.Loop("", True, x, body=g.loop_body(step, "float32"), outputs=2, name="spin")[1]

    cap = psutil.Process().memory_info().rss + 2**28
    source = source_with(tmp_path, write, Limits(compiler_memory_bytes=cap))
    assert_refused(lambda: reference_case(source), "'spin'", "of memory")


def test_an_artifact_is_stopped_where_onnx_runtime_cannot_tell(tmp_path):
    def write(g, x):  # ONNX Runtime has no Erf in float64.
        return by_data(g, g.Cast(g.Erf(g.Cast(x, to=11)), to=1))

    write_npz(tmp_path / "y.npz", {"spin": np.zeros(4, np.float32)})
    source = replace(source_with(tmp_path, write), sample_outputs=tmp_path / "y.npz")
    case = reference_case(source)
    artifact = unverified(source.model, case.inputs, tmp_path / "out")
    assert_refused(lambda: require_loops_to_end(artifact, [case]), "'spin'")


def test_bench_stops_at_inputs_on_which_a_loop_does_not_end(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNERY_MAX_LOOP_S", "0.2s")
    source = source_with(tmp_path, by_data)
    artifact = unverified(source.model, {"x": np.zeros(4, np.float32)}, tmp_path / "out")
    arguments = artifact, [source.model], source.sample_inputs, [{}], 1, Gates(), False
    assert_refused(lambda: bench_artifact(*arguments), "'spin'")


def test_calibration_data_on_which_a_loop_does_not_end_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNERY_MAX_LOOP_S", "0.2")
    g = Graph()
    x = g.input("x", [1, 4], values=[0] * 4)
    body = g.loop_body(lambda _, going, x: [going, g.Sin(x)], "float32")
    y = g.Loop("", g.Greater(g.ReduceMax(x, keepdims=0), 50.0), x, body=body, name="spin")
    path = g.save(tmp_path / "m.onnx", g.MatMul(y, g.weights(4, 4)))
    (data := tmp_path / "data").mkdir()
    for number in range(12):
        write_npz(data / f"{number}.npz", {"x": np.full((1, 4), 100 + number, np.float32)})
    assert_refused(lambda: import_model(path, precision="int8", calibration=data), "'spin'", ".npz")


LONG = 200_000
HONEST = {
    "a count": lambda g, x: always(g, x, LONG),
    "a count that is an input": lambda g, x: always(g, x, g.input("n", [], "int64", values=LONG)),
    "a count beside a condition": lambda g, x: by_data(g, x, LONG // 2),
    "a counter": lambda g, x: counting(g, x, LONG),
}


@pytest.mark.parametrize("case", HONEST)
def test_a_long_loop_gets_the_time_that_its_rounds_need(tmp_path, case):
    source = source_with(tmp_path, HONEST[case], Limits(loop_s=0.05))
    assert [array.shape for array in reference_case(source).expected.values()] == [(4,)]
    limit = loop_limit(load_graph(source).graph, read_npz(source.sample_inputs), source.limits)
    assert limit is None or limit.seconds > 1


def test_a_slow_model_is_not_blamed_on_its_short_loop(tmp_path):
    def write(g, x):  # Its sizes depend on data, so that no estimate sees its work.
        sides = g.Cast(g.Add(g.Mul(g.Slice(x, [0], [2]), 0.0), 1000.0), to=7)
        y = g.Expand(g.ReduceMax(x), sides)
        for _ in range(12):
            y = g.Sin(g.MatMul(y, y))
        return counting(g, g.ReduceMax(y, keepdims=0), 2)

    source = source_with(tmp_path, write, Limits(loop_s=0.01))
    graph = load_graph(source, measures=False).graph
    assert [array.shape for array in reference_case(source, graph).expected.values()] == [()]


def test_a_loop_that_ends_by_itself_compiles(tmp_path):
    source, notebook = source_with(tmp_path, lambda g, x: counting(g, x, 50), None), Notebook()
    packed(source, tmp_path / "out", notebook)
    assert notebook.verdict.status == "passed"
