"""Sequences whose lengths depend on data, and the loops that exporters write with them."""

import time

import numpy as np
import onnx
import pytest

import tunery
from tests.compiling import open_source, unverified_source
from tests.graphs import Graph, assert_matches_onnxruntime

FLOAT = onnx.TensorProto.FLOAT


def built(graph, outputs, folder):
    """Returns the model, and a function that compares it with ONNX Runtime on changed inputs."""
    model = graph.model()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    onnx.save(model, path := folder / "m.onnx")
    compiled = tunery.load(unverified_source(open_source(path, graph.values), folder / "out"))

    def check(**changes):
        inputs = graph.values | {
            k: np.asarray(v, graph.values[k].dtype) for k, v in changes.items()
        }
        assert_matches_onnxruntime(compiled.run(inputs), path, inputs)

    return compiled, check


def carrying(body, *places):
    """These inputs of the body are sequences."""
    for place in places:
        body.input[place].CopyFrom(
            onnx.helper.make_tensor_sequence_value_info(body.input[place].name, FLOAT, None)
        )
    return body


def test_a_loop_changes_a_sequence_anywhere_and_others_that_share_it_stay(tmp_path):
    g = Graph()
    x, sizes = g.input("x", [2, 6], declared=[2, "width"]), np.array([1, 0, 3, 2])
    cuts = g.input("cuts", [4], "int64", declared=["parts"], values=sizes)
    parts, at = g.SplitToSequence(x, cuts, axis=1), g.input("at", [], "int64", values=-1)

    def step(number, going, items):
        longer = g.SequenceInsert(
            items, g.Neg(g.SequenceAt(parts, number)), g.Mul(g.Min(number, 1), at)
        )
        drop, keep = g.body(lambda: [g.SequenceErase(longer, at)]), g.body(lambda: [longer])
        return [going, g.If(g.Equal(number, 2), then_branch=drop, else_branch=keep)]

    body = carrying(g.loop_body(step, "f4"), 2)
    items = g.Loop(g.SequenceLength(parts), True, g.SequenceEmpty(), body=body)
    shorter = g.SequenceErase(items)
    other = g.SequenceInsert(shorter, x)
    outputs = [g.ConcatFromSequence(each, axis=-1) for each in (other, items)]
    model, check = built(g, [*outputs, g.SequenceLength(shorter)], tmp_path)
    for at in (-1, 0, 1):
        check(at=at)
    check(cuts=[6])
    check(x=g.weights(2, 60), cuts=[2, 0, 1] * 20)
    for change, problem in [
        ({"at": np.array(2)}, "SequenceInsert node .* the position is outside the sequence"),
        ({"cuts": sizes[:3]}, "SplitToSequence node .* do not add up"),
        ({"cuts": np.array([7, -1])}, "SplitToSequence node .* a part's size"),
        ({"x": np.zeros((2, 0), "f4"), "cuts": sizes[:0]}, "SequenceErase node .* outside"),
    ]:
        with pytest.raises(tunery.InputError, match=problem):
            model.run(g.values | change)


def test_a_sequence_is_mapped_and_stacked_and_a_list_is_read_anywhere(tmp_path):
    g = Graph()
    x, at = g.input("x", [5, 3], declared=["rows", 3]), g.input("at", [], "int64", values=1)
    body = g.body(lambda row, whole: [g.Mul(row, g.ReduceMax(whole, keepdims=0))], "f4", "f4")
    body.output[0].type.tensor_type.elem_type = FLOAT
    mapped = g.SequenceMap(g.SplitToSequence(x, keepdims=0), x, body=body)
    outputs = [
        g.ConcatFromSequence(mapped, axis=1, new_axis=1),
        g.SequenceAt(g.SplitToSequence(x, 2), -1),
        g.SequenceAt(g.SequenceConstruct(x, g.weights(1, 2)), at),
    ]
    _, check = built(g, outputs, tmp_path)
    check()
    check(x=g.weights(1, 3), at=-2)


def test_the_time_to_lengthen_a_tensor_in_a_loop_is_in_proportion_to_the_rounds(tmp_path):
    g = Graph()
    x, count = g.input("x", [1, 256]), g.input("count", [], "int64", values=3)

    def step(number, going, rows):
        return [going, g.Concat(rows, g.Add(x, g.Cast(number, to=FLOAT)), axis=0)]

    rows = g.Loop(count, True, np.zeros((0, 256), "f4"), body=g.loop_body(step, "f4"))
    model, check = built(g, [rows], tmp_path)
    for rounds in (0, 1, 40):
        check(count=rounds)

    def seconds(rounds):
        start = time.thread_time()
        model.run(g.values | {"count": np.array(rounds)})
        return time.thread_time() - start

    few, many = (min(seconds(rounds) for _ in range(3)) for rounds in (200, 6400))
    assert many < 32 * 6 * few  # Copying all rows in each round takes 32 times 32 as long.


def test_tensorflows_loop_crops_and_resizes_any_number_of_boxes(tmp_path):
    g = Graph()
    images = g.input("images", [2, 3, 8, 8])
    boxes = g.input(
        "boxes", [2, 8], declared=["count", 8], values=[0, 0, 0.1, 0.2, 1, 1, 0.9, 1.2] * 2
    )
    owners = g.input("owners", [2], "int32", declared=["count"], values=[1, 0])

    def step(number, going):
        span = number, g.Add(number, [1])
        owner, box = g.Slice(owners, *span), g.Reshape(g.Slice(boxes, *span, [0]), [8])
        image = g.Slice(images, owner, g.Add(owner, np.int32([1])), np.int32([0]))
        sizes = g.Concat(g.Shape(image, end=2), [3, 4], axis=0)
        mode = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
        return [going, g.Squeeze(g.Resize(image, box, "", sizes, **mode), [0])]

    crops = g.Loop(g.Size(owners), True, body=g.loop_body(step, counter=[1]))
    _, check = built(g, [g.Reshape(crops, [-1, 3, 3, 4])], tmp_path)
    check()
    check(boxes=np.zeros((0, 8)), owners=[])
