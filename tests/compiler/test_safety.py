"""Whatever values an artifact gets, it answers or refuses. It never strays or leaks."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import tunery
from tests.commands import tunery_command
from tests.compiling import build, unverified
from tests.graphs import Graph, assert_matches_onnxruntime, small_cnn
from tests.memory import in_new_process

INT64_MAX = np.iinfo(np.int64).max
ONE = np.ones((1, 3), np.float32)
# For each operator: how it takes a [4, 3] tensor and a setting, a good setting, and bad ones.
SETTINGS = {
    "Gather": (lambda x, n: (x, n), [3, -4], [[4, 0], [0, -5], [INT64_MAX, 0], [2**32, 0]]),
    "GatherElements": (lambda x, n: (x, n), [[3, 0, -4]], [[[4, 0, 0]], [[0, 0, -5]]]),
    "GatherND": (lambda x, n: (x, n), [[3, -3]], [[[4, 0]], [[0, 3]], [[0, -4]]]),
    "ScatterElements": (lambda x, n: (x, n, ONE), [[3, 0, -4]], [[[0, 4, 0]], [[-5, 0, 0]]]),
    "ScatterND": (lambda x, n: (x, n, ONE), [[-4]], [[[4]], [[-5]]]),
    "Reshape": (
        lambda x, n: (x, n),
        [-1, 6],
        [[5, 2], [-1, -1], [-1, 5], [2**32, 2**32], [-2, -6]],
    ),
    "Expand": (lambda x, n: (x, n), [2, 1, 3], [[1, 2, 3], [-1, 4, 3], [2**40, 4, 3]]),
    "Tile": (lambda x, n: (x, n), [2, 0], [[-1, 1], [2**27, 2**27], [INT64_MAX, 1]]),
    "Pad": (lambda x, n: (x, n), [1, -1, 0, 2], [[-5, 0, 0, 0], [INT64_MAX, 0, INT64_MAX, 0]]),
    "Slice": (lambda x, n: (x, [0], [2], n), [1], [[2], [-3]]),
    "Squeeze": (lambda x, n: (x, n), None, [[0], [7]]),
    "ReduceSum": (lambda x, n: (x, n), [-1], [[2], [-3]]),
    "CumSum": (lambda x, n: (x, n), 1, [2, -3]),
    "ReverseSequence": (lambda x, n: (x, n), [4, 1, 2], [[5, 1, 1], [1, -1, 1]]),
    "ConstantOfShape": (lambda _, n: (n,), [2, 0], [[-1, 2], [2**31, 2**31], [2**62, 4]]),
    "Range": (lambda _, n: (0, n, 1), 5, [2**40, INT64_MAX]),
    "Div": (lambda _, n: ([-INT64_MAX - 1, 7], n), [2, -1], [[1, 0]]),
    "Mod": (lambda _, n: ([-INT64_MAX - 1, 7], n), [2, -3], [[0, 1]]),
}


@pytest.mark.parametrize("operator", SETTINGS)
def test_a_bad_index_or_size_is_an_error_that_names_the_node(operator, tmp_path):
    arguments, good, bad = SETTINGS[operator]
    graph = Graph()
    x, setting = (
        graph.input("x", [4, 3]),
        graph.input("n", np.shape(bad[0]), "int64", values=bad[0]),
    )
    path = graph.save(
        tmp_path / "m.onnx", getattr(graph, operator)(*arguments(x, setting), name="it")
    )
    model = tunery.load(unverified(path, graph.values, tmp_path / "out"))

    for values in bad:
        with pytest.raises(tunery.InputError, match=f"{operator} node 'it' cannot take its inputs"):
            model.run(graph.values | {"n": np.array(values)})
    if good is not None:
        inputs = graph.values | {"n": np.array(good)}
        assert_matches_onnxruntime(model.run(inputs), path, inputs)


def test_the_least_integer_divided_by_minus_one_does_not_trap(tmp_path):
    graph = Graph()
    x, y = (graph.input(name, [1], "int32", values=n) for name, n in (("x", -(2**31)), ("y", -1)))
    path = graph.save(tmp_path / "m.onnx", graph.Div(x, y), graph.Mod(x, y))
    quotient, rest = (
        tunery.load(unverified(path, graph.values, tmp_path)).run(graph.values).values()
    )
    assert (quotient.item(), rest.item()) == (-(2**31), 0)


def test_the_command_exits_with_2_on_an_index_out_of_range(tmp_path):
    graph = Graph()
    rows = graph.Gather(graph.weights(8, 4), graph.input("ids", [2], "int64"), name='{"a"}%s\n')
    path = graph.save(tmp_path / "m.onnx", graph.MatMul(rows, graph.weights(4, 4)))
    artifact = build(path, graph.values, tmp_path / "out")
    np.savez(tmp_path / "x.npz", ids=[1, 8])
    files = "--inputs", tmp_path / "x.npz", "--outputs", tmp_path / "y.npz"

    done = tunery_command(tmp_path / "home", "run", artifact, *files)

    assert done.returncode == 2 and not (tmp_path / "y.npz").exists()
    assert (
        """'{"a"}%s\\n' cannot take its inputs: an index is outside the range -8 to 7"""
        in done.stderr
    )


@pytest.fixture(scope="module")
def varying(tmp_path_factory):
    """A model whose tensors take thousands of sizes, with a loop and a check."""
    folder, graph = tmp_path_factory.mktemp("varying"), Graph()
    count = graph.input("count", [1], "int64", values=3)
    ones = graph.Expand(graph.Gather(graph.weights(8), graph.input("at", [], "int64")), count)
    body = graph.loop_body(lambda _, go, x: [go, graph.Neg(x), graph.Slice(x, [0], [1])], "f4")
    path = graph.save(folder / "m.onnx", *graph.Loop(2, True, ones, body=body, outputs=2))
    return unverified(path, graph.values, folder / "out")


def call(model, count, at=0):
    return model.run({"count": np.array([count]), "at": np.array(at)})


def memory_growth(artifact, count):
    model = tunery.load(artifact)

    def after(calls):
        for number in calls:
            if number % 10:
                call(model, 1 + (number**2 if number < 500 else number % 7))
            else:
                with pytest.raises(tunery.InputError):
                    call(model, 1, at=8)
        gc.collect()
        return psutil.Process().memory_info().rss

    # The first calls show sizes up to the largest, but only a few of them.
    settled = after([*range(499, 0, -37), *range(500, 3000)])
    return after(range(count)) - settled


def test_memory_stays_flat_over_100_000_calls_of_changing_sizes_and_errors(varying):
    assert in_new_process(memory_growth, varying, 100_000) < 4 * 2**20


def test_threads_get_their_own_answers_and_errors(varying):
    model = tunery.load(varying)

    def work(count):
        for _ in range(200):
            assert next(iter(call(model, count).values())).shape == (count,)
            with pytest.raises(tunery.InputError, match="Gather"):
                call(model, count, at=-9)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(1, 9)))


def test_any_layout_of_an_array_will_do(tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")
    model, image = tunery.load(build(path, inputs, tmp_path / "out")), inputs["image"]
    layouts = [
        np.asfortranarray(image),
        np.repeat(image, 2, axis=3)[..., ::2],
        image[..., ::-1].copy()[..., ::-1],
        image.astype(">f4"),
        np.frombuffer(b"\0" + image.tobytes(), np.float32, offset=1).reshape(image.shape),
    ]
    for layout in layouts:
        assert_matches_onnxruntime(model.run({"image": layout}), path, inputs)
    with pytest.raises(tunery.InputError, match="'image' is no array"):
        model.run({"image": [[1.0], [1.0, 2.0]]})
