"""The sizes at which a model with open sizes is verified."""

import os
import signal

import numpy as np
import pytest

from tests.compiling import HOST, Notebook, packed
from tests.graphs import Graph, run_onnxruntime
from tests.sized_models import BATCH, LENGTH, sized_source, text_model
from tunery import InputError, TuneryError
from tunery.arrays import write_npz
from tunery.documents import OpenSize
from tunery.runtime.model import CompiledModel
from tunery_compiler import cases
from tunery_compiler.cases import case_of
from tunery_compiler.importing import import_source
from tunery_compiler.verification import reference

HEIGHT, WIDTH = OpenSize(name="height", typical=96), OpenSize(name="width", typical=96)


def strided_model(path, stride):
    """Its sides must be multiples of `stride`."""
    g = Graph()
    x = g.input("x", [1, 1, stride, stride], declared=[1, 1, "height", "width"])
    return g.save(path, g.SpaceToDepth(x, blocksize=stride)), g.values


def shapes(case, name):
    return [each.inputs[name].shape for each in case.at_every_size]


def test_a_text_is_verified_from_nothing_up_to_the_models_limit(tmp_path):
    sizes = [BATCH, LENGTH]
    case = case_of(sized_source(*text_model(tmp_path / "m.onnx"), ids=sizes, mask=sizes))
    assert shapes(case, "ids") == [(1, 16), (1, 1), (3, 5), (3, 13), (1, 64), (0, 1), (1, 0)]
    large = case.others[3].inputs
    assert 40 < large["ids"].max() < 50 and set(large["mask"].ravel()) == {0, 1}


def test_sizes_stay_within_their_range(tmp_path):
    sizes = [2, OpenSize(name="length", typical=16, min=12, max=40)]
    case = case_of(sized_source(*text_model(tmp_path / "m.onnx"), ids=sizes, mask=sizes))
    assert [length for _, length in shapes(case, "ids")] == [16, 12, 15, 13, 40]


def test_sizes_of_different_names_move_together_if_they_must(tmp_path):
    other = OpenSize(name="other", typical=16)
    source = sized_source(*text_model(tmp_path / "m.onnx"), ids=[2, LENGTH], mask=[2, other])
    case = case_of(source)
    assert shapes(case, "ids") == shapes(case, "mask") and (2, 11) in shapes(case, "ids")


def test_a_size_that_is_the_sum_of_two_others_stays_so(tmp_path):
    g, sizes = Graph(), {"past": 16, "new": 32, "total": 48}
    past, new, total = (g.input(name, [n], declared=[name]) for name, n in sizes.items())
    path = g.save(tmp_path / "m.onnx", g.MatMul(g.Concat(past, new, axis=0), total))
    opened = {name: [OpenSize(name=name, typical=n)] for name, n in sizes.items()}
    case = case_of(sized_source(path, g.values, **opened))
    found = {(c.inputs["past"].size, c.inputs["new"].size) for c in case.others}
    assert found >= {(1, 1), (3, 5), (11, 23), (256, 512), (0, 1)}


def test_sides_that_must_be_multiples_get_other_multiples(tmp_path):
    source = sized_source(*strided_model(tmp_path / "m.onnx", 32), x=[1, 1, HEIGHT, WIDTH])
    sides = [shape[2:] for shape in shapes(case_of(source), "x")]
    assert sides[:4] == [(96, 96), (32, 32), (64, 160), (1536, 1536)]


def test_sizes_that_leave_a_pool_no_window_are_left_out(tmp_path):
    g = Graph()
    x = g.input("x", [1, 1, 16], declared=[1, 1, "length"])
    path = g.save(tmp_path / "m.onnx", g.MaxPool(x, kernel_shape=[3]))
    assert min(shapes(case_of(sized_source(path, g.values, x=[1, 1, LENGTH])), "x")) == (1, 1, 3)


def test_typical_sizes_that_the_model_rejects_are_moved(tmp_path):
    source = sized_source(*strided_model(tmp_path / "m.onnx", 64), x=[1, 1, HEIGHT, WIDTH])
    (function,) = import_source(source, HOST).program.functions
    assert function.variant.inputs[0].typical_shape == [1, 1, 256, 256]
    source = sized_source(*strided_model(tmp_path / "m.onnx", 13), x=[1, 1, HEIGHT, WIDTH])
    with pytest.raises(InputError, match="--sample-inputs"):
        case_of(source)


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGSTOP], ids=["crash", "hang"])
def test_a_size_that_ends_the_reference_is_left_out(ending, tmp_path, monkeypatch):
    run, sessions, start = reference._most_finite, [], reference.open_session

    def fragile(session, guesses, **options):
        if not (first := next(iter(guesses)))["ids"].shape[0]:
            os.kill(os.getpid(), ending)
        return run(session, [first], **options)

    monkeypatch.setattr(reference, "_most_finite", fragile)
    monkeypatch.setattr(
        reference, "open_session", lambda *a, **more: sessions.append(a) or start(*a, **more)
    )
    monkeypatch.setattr(cases, "_PATIENCE_S", 2)
    sizes = [BATCH, LENGTH]
    case = case_of(sized_source(*text_model(tmp_path / "m.onnx"), ids=sizes, mask=sizes))
    assert shapes(case, "ids")[-2:] == [(1, 64), (1, 0)] and len(sessions) == 1


def test_lengths_fit_each_size(tmp_path):
    g = Graph()
    x = g.input("x", [9, 4], declared=[9, "length"])
    steps = g.Unsqueeze(g.Range(0, g.Gather(g.Shape(x), 1), 1), [0])
    y = g.Where(g.Less(steps, g.input("lengths", [9, 1], "int64")), x, 0.0)
    case = case_of(sized_source(g.save(tmp_path / "m.onnx", y), g.values, x=[9, LENGTH]))
    for each in case.at_every_size:
        length, lengths = each.inputs["x"].shape[1], each.inputs["lengths"]
        assert not length or (lengths.min() >= 1 and length / 2 < lengths.max() <= length)


def test_samples_decide_at_their_size_and_are_tiled_where_guesses_fail(tmp_path):
    g = Graph()
    x = g.input("x", [4], declared=["length"], values=[101, 102, 103, 104])
    path = g.save(tmp_path / "m.onnx", g.Sqrt(g.Sub(x, 100.0)))
    samples = {"sample_inputs": tmp_path / "x.npz", "sample_outputs": tmp_path / "y.npz"}
    write_npz(samples["sample_inputs"], g.values)
    write_npz(samples["sample_outputs"], run_onnxruntime(path, g.values))
    case = case_of(sized_source(path, g.values, samples, x=[LENGTH]))
    assert (case.reference, case.inputs["x"].size) == ("sample outputs", 4)
    assert all(each.reference.startswith("onnxruntime") for each in case.others)
    for each in case.others:
        np.testing.assert_array_equal(
            each.inputs["x"], np.resize(g.values["x"], each.inputs["x"].size)
        )
    assert max(shapes(case, "x")) == (64,)


@pytest.mark.parametrize(
    ("size", "fault", "words"),
    [
        (0, "refuses", None),
        (1, "refuses", r"for 'x' as float32\[1\], it refuses to run \(No\)"),
        (256, "errs", r"for 'x' as float32\[256\], output 'y' is off by"),
    ],
)
def test_a_fault_at_any_size_but_a_refusal_of_0_fails(size, fault, words, tmp_path, monkeypatch):
    run, g, notebook = CompiledModel.run, Graph(), Notebook()
    path = g.save(tmp_path / "m.onnx", g.Neg(g.input("x", [4], declared=["length"]), output="y"))

    def faulty(model, inputs):
        if inputs["x"].size == size and fault == "refuses":
            raise InputError("invalid_inputs", "No.")
        return {"y": run(model, inputs)["y"] + (inputs["x"].size == size)}

    monkeypatch.setattr(CompiledModel, "run", faulty)
    source = sized_source(path, g.values, x=[LENGTH])
    if words:
        with pytest.raises(TuneryError, match=words) as caught:
            packed(source, tmp_path / "out", notebook)
        assert caught.value.code == "verification_failed"
    else:
        packed(source, tmp_path / "out", notebook)
        assert notebook.verdict.input_shapes == [{"x": [n]} for n in (16, 1, 3, 11, 256)]
        assert (notebook.verdict.status, notebook.verdict.gaps) == ("passed", None)
