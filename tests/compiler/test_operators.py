"""What ONNX's node tests leave out: other opsets, odd graphs, and the traps of TVM and LLVM."""

import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import check_graph, operators, unverified
from tests.graphs import Graph, assert_matches_onnxruntime


def check(graph, outputs, folder, *other_inputs):
    """Without a job's verification, which would make up other inputs than the graph's own."""
    path = graph.save(folder / "m.onnx", *outputs)
    model = tunery.load(unverified(path, graph.values, folder / "out"))
    for inputs in (graph.values | other for other in ({}, *other_inputs)):
        assert_matches_onnxruntime(model.run(inputs), path, inputs)


def test_floats_keep_their_rounding_and_their_nans(tmp_path):
    g = Graph()
    x = g.input("x", [16], values=[np.nan, np.inf, -np.inf, 0, *np.linspace(-2, 2, 12)])
    big, one = g.input("big", [], values=1.5 * 2**23), g.input("one", [], values=1)
    outputs = [
        g.Sub(g.Add(x, big), big),
        g.Add(g.Sub(x, big), big),
        g.Sub(x, x),
        g.Mul(x, 0.0),
        g.Div(x, 0.0),
        g.Not(g.Equal(x, x)),
        g.Not(g.Less(x, one)),
        g.Or(g.Less(x, one), g.GreaterOrEqual(x, one)),
        g.Where(g.Less(x, one), 1.0, g.Where(g.GreaterOrEqual(x, one), 2.0, 3.0)),
        g.Cast(x, to=onnx.TensorProto.BOOL),
        g.Max(x, one),
        g.Min(one, x),
        g.Relu(x),
    ]
    check(g, outputs, tmp_path)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_indices_that_wrap_round_are_vectorised_rightly(dtype, tmp_path):
    g, outputs = Graph(opset=19), []
    for rows in (2, 4, 8):
        x = g.input(f"x{rows}", [2, 3, rows, 5], dtype, values=np.arange(30 * rows))
        outputs += [g.Tile(x, [2, 6, 16 // rows, 2]), g.Pad(x, [0, 3, 4, 0] * 2, mode="wrap")]
    check(g, outputs, tmp_path)


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_spreads_through_extremes(axis, tmp_path):
    g = Graph()
    x = g.input("x", [32, 32])
    g.values[x][[0, 5, 31], [31, 9, 0]] = np.nan
    path = g.save(
        tmp_path / "m.onnx", *(f(x, axes=[axis], keepdims=0) for f in (g.ReduceMax, g.ReduceMin))
    )
    largest, least = tunery.load(unverified(path, g.values, tmp_path)).run(g.values).values()
    np.testing.assert_array_equal([largest, least], [g.values[x].max(axis), g.values[x].min(axis)])


def test_nan_is_the_largest_value_for_top_k_and_arg_max(tmp_path):
    g = Graph()
    x = g.input("x", [6], values=[1, np.nan, 3, -np.inf, np.nan, 2])
    orders = [g.TopK(x, [6], largest=flag, outputs=2)[1] for flag in (1, 0)]
    path = g.save(tmp_path / "m.onnx", *orders, g.ArgMax(x))
    results = tunery.load(unverified(path, g.values, tmp_path)).run(g.values).values()
    assert [each.tolist() for each in results] == [[1, 4, 2, 5, 0, 3], [3, 0, 5, 2, 1, 4], [1]]


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize("opset", [7, 9, 10, 11, 12])
def test_the_forms_of_old_opsets(opset, is_constant, tmp_path):
    g = Graph(opset=opset)
    x = g.weights(2, 3, 4, 5) * 9 if is_constant else g.input("x", [2, 3, 4, 5])
    scales = np.array([1, 1, 1.5, 0.7 if opset > 9 else 2], np.float32)
    outputs = [g.Softmax(x), g.LogSoftmax(x, axis=2), g.Hardmax(x, axis=2), g.LRN(x, size=3)]
    outputs += [g.Split(x, split=[1, 2], axis=1, outputs=2)[1], g.ReduceSum(x, axes=[0, 2])]
    outputs += [g.Squeeze(g.Unsqueeze(x, axes=[0, 5]), axes=[5]), g.Dropout(x)]
    if opset < 11:
        outputs += [g.Clip(x, min=-0.5), g.Pad(x, pads=[0, 0, 1, 2, 0, 0, 0, -1], value=3.0)]
    if opset < 10:
        outputs += [g.Slice(x, starts=[1, -3], ends=[99, -1], axes=[1, 3])]
        outputs += g.TopK(x, k=2, axis=2, outputs=2)
    for mode in ("nearest", "linear") if opset < 11 else ():
        if opset == 7:
            outputs.append(g.Upsample(x, scales=scales.tolist(), mode=mode))
        else:
            outputs.append((g.Upsample if opset == 9 else g.Resize)(x, scales, mode=mode))
    check(g, outputs, tmp_path)


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("scales", [(1.3, 0.7), (1.05, 1.05), (1.05, 2.5), (0.35, 0.45)])
def test_resizing_by_fractions(mode, scales, tmp_path):
    """In float32, 10 times 1.3 is 13 and 10 times 0.7 is 7. In float64 they are less."""
    g, factors = Graph(opset=19), np.array([1, 1, *scales], np.float32)
    x, at_run_time = g.input("x", [1, 2, 10, 10]), g.input("scales", [4], values=factors)
    outputs = [g.Resize(x, "", factors, mode=mode), g.Resize(x, "", at_run_time, mode=mode)]
    if mode != "nearest":
        outputs.append(g.Resize(x, "", factors, mode=mode, antialias=1, exclude_outside=1))
    check(g, outputs, tmp_path, {"scales": factors[[0, 1, 3, 2]]})


@pytest.mark.parametrize(("centred", "mode"), [(0, "avg"), (1, "max")])
def test_a_detectors_tail(centred, mode, tmp_path):
    g = Graph()
    boxes = g.input("boxes", [2, 60, 4], values=g.random.uniform(0, 5, (2, 60, 4)))
    tying = g.random.standard_normal((2, 3, 60)).round(1)
    scores, image = g.input("scores", [2, 3, 60], values=tying), g.input("image", [2, 2, 6, 6])
    most, least = (
        g.input("most", [1], "int64", values=2**63 - 1),
        g.input("least", [1], values=-0.5),
    )
    chosen = g.NonMaxSuppression(boxes, scores, most, 0.3, least, center_point_box=centred)
    kept = g.GatherND(boxes, g.Gather(chosen, [0, 2], axis=1))
    region = np.array([0, -0.2, 1.3, 1], np.float32)  # Partly outside, but never inside out.
    owners = g.Gather(chosen, 0, axis=1)
    patches = g.RoiAlign(image, g.Mul(kept, region), owners, output_height=2, mode=mode)
    changes = [{"most": np.array([n])} for n in (3, 0)] + [{"least": np.array([99], np.float32)}]
    check(g, [chosen, kept, g.MatMul(g.Flatten(patches), g.weights(4, 3))], tmp_path, *changes)


@pytest.mark.parametrize("mask", ["none", "causal", "input"])
def test_onnxs_attention_becomes_the_attention_kernel(mask, tmp_path):
    g = Graph(opset=23)
    inputs = [g.input(name, [2, 8, 8 * heads]) for name, heads in (("q", 4), ("k", 2), ("v", 2))]
    if mask == "input":  # The first query sees nothing.
        inputs.append(g.input("seen", [8, 8], "bool", values=np.tri(8, k=-1)))
    y = g.Attention(*inputs, q_num_heads=4, kv_num_heads=2, is_causal=int(mask == "causal"))
    calls = operators(check_graph(g, [y], tmp_path))
    assert "attention" in calls and "matmul" not in calls


def test_outputs_that_nothing_computes(tmp_path):
    g = Graph()
    x, unused = g.input("x", [2]), g.input("unused", [0, 3])
    constants = g.Constant(value_float=2.5), g.Constant(value_ints=[1, 2]), g.Shape(x)
    check(g, [x, unused, g.Identity(x), g.Identity(x), *constants], tmp_path)


def test_decided_branches_may_use_the_same_names(tmp_path):
    def choice(number):
        body = onnx.parser.parse_graph(
            f"g () => (float r) {{ r = Constant <value_float = {number}> () }}"
        )
        return g.If(True, then_branch=body, else_branch=body)

    g = Graph()
    check(g, [g.Mul(g.input("x", [3]), g.Sub(choice(1.0), choice(5.0)))], tmp_path)


def test_a_long_chain_compiles(tmp_path):
    g = Graph()
    x = g.input("x", [8])
    for _ in range(200):
        x = g.LeakyRelu(g.Sub(0.1, x), alpha=0.9)
    check(g, [x], tmp_path)
