"""If, Loop, Scan and functions, on other values than those that they were compiled with."""

import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import build, check_graph, operators
from tests.graphs import Graph, assert_matches_onnxruntime


def check_each(graph, outputs, folder, *changes):
    calls = check_graph(graph, outputs, folder)
    model = tunery.load(folder / "out")
    for change in changes:
        inputs = graph.values | {k: np.asarray(v, graph.values[k].dtype) for k, v in change.items()}
        assert_matches_onnxruntime(model.run(inputs), folder / "model.onnx", inputs)
    return calls


def test_branches_have_templates_and_may_differ_in_shape(tmp_path):
    g = Graph()
    x = g.Relu(g.input("x", [1, 8, 6, 6]))
    then = g.body(lambda: [g.Relu(g.Conv(x, g.weights(8, 8, 3, 3))), g.Dropout(x)])
    otherwise = g.body(lambda: [g.MatMul(x, g.weights(6, 9)), g.weights(1, 8, 6, 6)])
    y, z = g.If(g.input("which", [], "bool"), then_branch=then, else_branch=otherwise, outputs=2)
    outputs = [g.Softmax(y), g.MatMul(z, g.weights(6, 8))]
    calls = check_each(g, outputs, tmp_path, {"which": True}, {"which": False})
    assert [name for name in operators(calls) if name and name != "transpose"] == [
        "conv",
        "dense",
        "softmax",
        "dense",
    ]


def test_a_branch_that_shapes_decide_is_dropped_with_what_it_holds(tmp_path):
    g = Graph()
    x = g.input("x", [1, 5], declared=["batch", 5])
    then, otherwise = (
        g.body(lambda: [g.Squeeze(x, [0])]),
        g.body(lambda: [g.OptionalGetElement(g.Optional(x))]),
    )
    y = g.If(g.Equal(g.Gather(g.Shape(x), 0), 1), then_branch=then, else_branch=otherwise)
    assert operators(check_graph(g, [g.MatMul(y, g.weights(5, 8))], tmp_path)) == ["dense"]


def test_a_loop_ends_by_count_or_condition_and_stacks_any_number_of_rounds(tmp_path):
    g = Graph()
    limit = g.input("limit", [], "int64", values=99)

    def step(number, _, one, other):  # The carried values change places.
        new = g.Tanh(g.MatMul(one, g.weights(8, 8)))
        return [g.Less(number, limit), other, g.Add(new, "x"), new, number]

    body, x = g.loop_body(step, "f4", "f4"), g.input("x", [2, 8])
    count, starts = g.input("count", [], "int64", values=3), g.input("starts", [], "bool", values=1)
    outputs = g.Loop(count, starts, x, g.Neg(x), body=body, outputs=4)
    changes = [{"count": n} for n in (1, 16, 17, 70)] + [{"count": 2**62, "limit": 40}]
    assert "dense" in operators(check_each(g, outputs, tmp_path, *changes))

    for change in ({"count": np.array(-1)}, {"starts": np.array(False)}):
        last, _, stack, _ = tunery.load(tmp_path / "out").run(g.values | change).values()
        assert np.array_equal(last, g.values["x"]) and stack.shape == (0, 2, 8)


def test_a_carried_value_may_grow_as_in_decoding(tmp_path):
    g = Graph()

    def step(number, going, tokens):
        last = g.Gather(tokens, g.Sub(g.Shape(tokens), 1))
        scores = g.MatMul(g.Gather(g.weights(20, 8), last), g.weights(8, 20))
        return [going, g.Concat(tokens, g.ArgMax(scores, axis=1, keepdims=0), number, axis=0)]

    start, count = (
        g.input("start", [2], "int64", values=[3, 7]),
        g.input("n", [], "int64", values=4),
    )
    tokens = g.Loop(count, "", start, body=g.loop_body(step, "int64", counter=[1]))
    check_each(g, [tokens], tmp_path, {"n": 0}, {"n": 19, "start": [1, 19]})


def test_loops_nest_and_run_long(tmp_path):
    g = Graph()
    x, rounds = g.input("x", [3]), g.input("n", [], "int64", values=3)

    def inner(number, going, total):
        then, otherwise = g.body(lambda: [g.Add(total, 1)]), g.body(lambda: [g.Sub(total, 2)])
        is_odd = g.Cast(g.Mod(number, 2), to=onnx.TensorProto.BOOL)
        return [going, g.If(is_odd, then_branch=then, else_branch=otherwise)]

    def outer(number, going, total):
        new = g.Loop(rounds, True, total, body=g.loop_body(inner, "int64"))
        return [going, new, g.Mul(x, g.Cast(new, to=onnx.TensorProto.FLOAT))]

    outputs = g.Loop(2, True, 0, body=g.loop_body(outer, "int64"), outputs=2)
    check_each(g, outputs, tmp_path, {"n": 50_001})


def test_a_stacked_value_that_changes_its_shape_is_an_error(tmp_path):
    g = Graph()
    body = g.loop_body(lambda number, going: [going, g.Range(-1, number, 1)])
    stack = g.Loop(g.input("n", [], "int64", values=1), True, body=body, name="it")
    np.savez(tmp_path / "x.npz", **g.values)
    path = g.save(tmp_path / "m.onnx", stack)
    model = tunery.load(build(path, g.values, tmp_path / "out", sample_inputs=tmp_path / "x.npz"))
    with pytest.raises(tunery.InputError, match=r"Loop node 'it' .* changes its shape"):
        model.run({"n": np.array(2)})


def test_a_scan_takes_and_gives_any_axes_and_directions(tmp_path):
    g = Graph()

    def step(state, row, column):
        new = g.Tanh(g.Add(g.MatMul(g.Add(state, row), g.weights(4, 4)), column))
        return [new, new, g.ReduceSum(new, keepdims=0)]

    layout = {"scan_input_axes": [1, -1], "scan_input_directions": [0, 1]}
    layout |= {"scan_output_axes": [-1, 0], "scan_output_directions": [1, 0]}
    inputs = g.weights(2, 4), g.input("rows", [2, 20, 4]), g.input("columns", [2, 4, 20])
    body = g.body(step, "f4", "f4", "f4")
    check_graph(g, g.Scan(*inputs, body=body, num_scan_inputs=2, outputs=3, **layout), tmp_path)


def test_sequences_of_known_length(tmp_path):
    g = Graph()
    parts = g.SplitToSequence(g.Exp(g.input("x", [7, 4])), 3)
    changed = g.SequenceErase(g.SequenceInsert(parts, g.Neg(g.SequenceAt(parts, -1)), 0), 1)
    rows = g.ConcatFromSequence(g.SplitToSequence("x", axis=1, keepdims=0), axis=0, new_axis=1)
    check_graph(
        g, [g.ConcatFromSequence(changed, axis=0), g.SequenceLength(changed), rows], tmp_path
    )


def test_local_functions_nest_and_pass_attributes_into_branches(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 18, "local" : 1]>
        main (float[2, 3] x, bool which) => (float[2, 3] y) {
            once = local.Outer <slope = 0.5> (x, which)
            y = local.Inner (once)
        }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope> (x, which) => (y) {
            y = If (which) <
                then_branch = yes () => (float[2, 3] a) {
                    a = local.Inner <rate: float = @slope> (x)
                },
                else_branch = no () => (float[2, 3] b) { b = Neg (x) }>
        }
        <domain: "local", opset_import: ["" : 18]>
        Inner <rate: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @rate> (x) }
    """)
    onnx.save(model, path := tmp_path / "m.onnx")
    x = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
    compiled = tunery.load(build(path, {"x": x, "which": np.array(True)}, tmp_path / "out"))
    for inputs in ({"x": x, "which": np.array(which)} for which in (True, False)):
        assert_matches_onnxruntime(compiled.run(inputs), path, inputs)
