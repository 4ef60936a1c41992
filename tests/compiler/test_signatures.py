"""A kernel's types: in its record, in the graph, and after each phase of passes."""

from dataclasses import replace

import pytest

from tests.compiling import HOST, source_of
from tests.graphs import Graph, small_cnn
from tests.tuning import SMALL
from tests.workloads import RESIDUAL
from tunery import TuneryError
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph import nodes, passes
from tunery_compiler.graph.passes.fuse.epilogues import fuse_epilogues
from tunery_compiler.graph.passes.lower.matmuls import lower_matmuls
from tunery_compiler.tuning.tasks import structure_of
from tunery_compiler.workloads import Dense, parse_workload
from tunery_compiler.workloads.dtypes import DTypes
from tunery_compiler.workloads.signature import TensorType

MIXED = DTypes(inputs="uint8", constants="int8", outputs="float16")


def test_arguments_go_inputs_weights_operands_outputs():
    dense = Dense(rows=2, depth=3, columns=4, epilogue=RESIDUAL, dtypes=MIXED)
    assert list(dense.signature) == [
        TensorType((2, 3), "uint8"),
        TensorType((1,), "uint8"),  # Bytes come with their zero point, and a bias for their sums.
        TensorType((4,), "int32"),
        TensorType((3, 4), "int8"),
        TensorType((4,), "float32"),
        TensorType((2, 4), "float32"),
        TensorType((2, 4), "float16"),
    ]


@pytest.mark.parametrize(
    ("dtypes", "stored"),
    [
        (DTypes(), None),
        (DTypes.all("float16"), "float16"),
        (
            MIXED,
            {"inputs": "uint8", "constants": "int8", "operands": "float32", "outputs": "float16"},
        ),
    ],
)
def test_a_record_names_types_only_as_far_as_it_must(dtypes, stored):
    workload = SMALL.workload.model_copy(update={"dtypes": dtypes})
    fields = workload.model_dump()
    assert fields.get("dtype") == stored and "dtypes" not in fields
    assert parse_workload(fields) == workload and workload.is_plain == (stored is None)


def graph_of(path, inputs, precision=None):
    graph = load_graph(source_of(path, inputs)).graph
    if precision:
        passes.optimise(graph, replace(HOST, precision=precision))
    return graph


def test_float16_kernels_hand_their_results_on_without_casts(tmp_path):
    g = Graph()
    y = g.Relu(g.Gemm(g.input("x", [8, 16]), g.weights(16, 16), g.weights(16)))
    path = g.save(tmp_path / "m.onnx", g.Softmax(g.MatMul(y, g.weights(16, 32))))

    graph = graph_of(path, g.values, "float16")

    assert [(node.op_type, nodes.dtype(node.outputs[0])) for node in graph] == [
        ("Cast", "float16"),
        ("dense", "float16"),
        ("dense", "float16"),
        ("Cast", "float32"),
        ("softmax", "float32"),
    ]


def test_the_structure_that_keys_a_plan_has_no_storage_casts(tmp_path):
    model = small_cnn(tmp_path / "m.onnx")
    wide, narrow = (structure_of(graph_of(*model, each)) for each in ("float32", "float16"))
    assert [places for _, places in narrow] == [places for _, places in wide] and narrow != wide


def move_last_to_front(graph):
    graph.insert_before(graph[0], graph[-1])


def change_type(graph):
    kernel = next(filter(None, map(nodes.kernel_of, graph)))
    kernel.workload = kernel.workload.model_copy(update={"dtypes": DTypes(constants="int8")})


def change_size(graph):
    kernel = next(filter(None, map(nodes.kernel_of, graph)))
    kernel.workload = kernel.workload.model_copy(update={"rows": 9})


@pytest.mark.parametrize(
    ("phase", "fault", "check"),
    [
        ("CANONICALISE", lower_matmuls, "is_no_kernel"),
        ("MATCH", move_last_to_front, "is_in_order"),
        ("LAYOUT", fuse_epilogues, "has_no_epilogue"),
        ("FUSE", change_type, "fits_signature"),
        ("FUSE", change_size, "fits_signature"),
    ],
)
def test_a_pass_that_breaks_its_phases_promise_is_caught(
    phase, fault, check, tmp_path, monkeypatch
):
    g, sound = Graph(), getattr(passes, phase)
    path = g.save(tmp_path / "m.onnx", g.Relu(g.MatMul(g.input("x", [8, 16]), g.weights(16, 4))))
    monkeypatch.setattr(passes, phase, replace(sound, passes=[*sound.passes, fault]))
    with pytest.raises(TuneryError, match=f"after the phase '{sound.name}', {check} does not"):
        graph_of(path, g.values, "float32")
