"""What text-to-speech models need: a predicted length, long signals, and the phases of a STFT."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.compiling import HOST, open_source, source_of
from tests.graphs import Graph, run_onnxruntime
from tests.open_models import Built
from tests.open_workloads import symbol
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph import nodes
from tunery_compiler.importing import import_source
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.verification.data_sizes import with_data_sizes
from tunery_compiler.verification.generated_inputs import input_guesses
from tunery_compiler.workloads import Axis, Conv, dims

HANN = np.hanning(21)[:20].astype(np.float32)


@pytest.mark.parametrize("declared", [[2, 203], ["batch", "samples"]], ids=["fixed", "open"])
def test_a_stft_takes_a_real_signal_of_two_axes(declared, tmp_path):
    g = Graph()
    x, window = g.input("x", [2, 203], declared=declared), g.input("window", [12])
    pair = g.input("pair", [3, 2])  # It is no complex number.
    fast = [g.STFT(x, 5, HANN, 20), g.STFT(x, 3, window, onesided=0), g.STFT(x, 7, "", 64)]
    built = Built(g, [*fast, g.STFT(pair, 1, "", 2)], tmp_path)

    for shape in [(2, 203), (1, 64), (3, 90)][: 3 if "batch" in declared else 1]:
        built.check(x=shape, window=[12], pair=[3, 2])
    assert built.kernels.count("dense") == len(fast)


def test_short_frames_have_onnx_runtimes_phases_where_a_bin_is_only_rounding(tmp_path):
    """Under this window, a constant has two bins, and both are real."""
    g = Graph()
    x = g.input("x", [1, 400, 1], values=np.full(400, -0.0407))
    built = Built(g, [y := g.STFT(x, 5, HANN, 20)], tmp_path)

    ours, theirs = (
        outputs[y][0, 0] @ np.array([1, 1j])
        for outputs in (built.model.run(g.values), run_onnxruntime(built.path, g.values))
    )

    assert ours.all(), "A model would divide 0 by 0."
    assert np.angle(ours[0]) == pytest.approx(np.angle(theirs[0]))  # Not minus pi.
    assert np.median(abs(np.angle(ours[2:] / theirs[2:]))) < 0.5


def stretched(path, durations):
    """A convolution on as many frames as the durations add up to."""
    g = Graph()
    given = g.input("durations", [len(durations)], declared=["phonemes"], values=durations)
    count = g.Cast(g.ReduceSum(g.Abs(given), keepdims=0), to=TensorProto.INT64)
    times = g.Cast(g.Range(0, count, 1), to=TensorProto.FLOAT)
    frames = g.Sin(g.Mul(g.Unsqueeze(times, [0, 1]), g.weights(1, 8, 1)))
    return g.save(path, g.Conv(g.Pad(frames, [0, 0, 3, 0, 0, 3]), g.weights(8, 8, 3))), g.values


def typical_frames(source):
    (conv,) = nodes.find(load_graph(source).graph, "Conv")
    return dims.typical(nodes.shape(conv.outputs[0])[-1]) - 4


def test_kernels_behind_a_predicted_length_are_chosen_for_that_of_the_samples(tmp_path):
    path, inputs = stretched(tmp_path / "m.onnx", [400, 600, 24])
    np.savez(samples := tmp_path / "x.npz", **inputs)

    tasks = import_source(source_of(path, inputs, sample_inputs=samples), HOST).tasks

    (conv,) = (task.workload for task in tasks if isinstance(task.workload, Conv))
    assert dims.typical(conv.x.size) == 1024


@pytest.mark.parametrize(("durations", "typical"), [([300, 7], 307), ([1, 2], 64), ([0], 64)])
def test_a_short_or_empty_result_leaves_the_guess_as_it_is(durations, typical, tmp_path):
    path, inputs = stretched(tmp_path / "m.onnx", durations)
    source = open_source(path, inputs)
    assert typical_frames(with_data_sizes(source, load_graph(source).graph, inputs)) == typical


def test_the_guess_stays_where_the_reference_fails(tmp_path):
    path, inputs = stretched(tmp_path / "m.onnx", [300])
    source, misfit = open_source(path, inputs), {"durations": np.zeros(1, np.int8)}
    assert typical_frames(with_data_sizes(source, load_graph(source).graph, misfit)) == 64


def test_a_generated_speed_is_the_normal_one(tmp_path):
    """A drawn one could be negative or tiny, and give no frames or millions."""
    g = Graph()
    durations = g.Round(g.Div(g.Exp(g.input("x", [9])), g.input("speed", [1])))
    count = g.Cast(g.ReduceSum(durations, keepdims=0), to=TensorProto.INT64)
    y = g.Mul(g.Cast(g.Range(0, count, 1), to=TensorProto.FLOAT), g.input("gain", [1]))
    source = source_of(g.save(tmp_path / "m.onnx", y), g.values)

    first = next(input_guesses(load_graph(source).graph, source.inputs))

    assert first["speed"] == 1 and first["gain"] != 1 and (first["x"] != 1).all()


def test_a_vocoders_long_signal_is_not_copied_whole():
    width = symbol("width", 2**16)
    x = Axis(size=width, kernel=3, dilation=2, before=2, after=2, outputs=width)
    conv = Conv(batch=1, y=Axis(size=1, outputs=1), x=x, channels=32, filters=32)
    assert Task(conv, HOST, calls=1).default.template.name == "signal_conv"
