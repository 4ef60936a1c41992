"""Each limit lets through what reaches it, and refuses what passes it, by its setting's name."""

import io

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.api.calls import assert_problem, client_of, upload
from tests.compiling import source_of
from tests.graphs import Graph, small_cnn
from tests.mxnet_models.cases import CASES
from tests.stored import HOST, add_model, succeeded_job
from tests.uploads import read, tarred, written, zipped
from tunery.errors import InputError
from tunery_common.limits import Limits
from tunery_compiler.frontend.loading import load_graph


def assert_is_the_limit(name, amount, *paths):
    read(*paths, **{name: amount})
    with pytest.raises(InputError, match=f"TUNERY_MAX_{name.upper()}"):
        read(*paths, **{name: amount - 1})


def with_functions(path, levels, calls):
    """Each function calls the next so many times."""
    graph = Graph()
    model = graph.model(graph.Relu(graph.input("x", [1])))
    model.graph.node[0].op_type, model.graph.node[0].domain = "f0", "own"
    for level in range(levels):
        called = (f"f{level + 1}", "own") if level + 1 < levels else ("Relu", "")
        body = [helper.make_node(called[0], ["x"], ["y"], domain=called[1])] * calls
        model.functions.append(helper.make_function("own", f"f{level}", ["x"], ["y"], body, []))
    onnx.save(model, path)
    return path


def with_branches(path, levels):
    graph = Graph()
    model = graph.model(graph.Relu(graph.input("x", [1])))
    inner = model.graph
    for _ in range(levels):
        inner = inner.node.add(op_type="If").attribute.add(name="then_branch").g
        inner.name = "branch"
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_archives(pack, tmp_path):
    files = {"m.onnx": small_cnn(tmp_path / "m.onnx")[0].read_bytes(), "a": b"a", "b": b"b"}
    (archive,) = written(tmp_path, {"archive": pack(files)})
    assert_is_the_limit("archive_members", 3, archive)
    assert_is_the_limit("unpacked_bytes", sum(map(len, files.values())), archive)


def test_graphs_are_measured_as_if_inlined(tmp_path):
    path = tmp_path / "m.onnx"
    assert_is_the_limit("graph_nodes", 2**5, with_functions(path, 5, 2))
    assert_is_the_limit("graph_nesting", 5, path)
    assert_is_the_limit("graph_nesting", 7, with_branches(path, 7))
    assert_is_the_limit("tensor_bytes", 4 * 16 * 16 * 9, small_cnn(path)[0])
    with pytest.raises(InputError, match="100,000,000,000,000,000,000 nodes"):
        read(with_functions(path, 20, 10))
    with pytest.raises(InputError, match="nests"):
        read(with_branches(path, 200))
    case = CASES["zoo_resnet18_v1"]
    with pytest.raises(InputError, match="TUNERY_MAX_GRAPH_NODES"):
        read(case.symbol, case.params, graph_nodes=10)


@pytest.mark.parametrize("maker", ["ConstantOfShape", "Expand", "in a branch"])
def test_a_tensor_inside_the_graph_is_refused_before_it_is_made(maker, tmp_path):
    graph, huge = Graph(), np.array([2**20, 2**20])
    x = graph.input("x", [1])
    if maker == "in a branch":
        branches = [graph.body(lambda: [graph.ConstantOfShape(huge)]) for _ in range(2)]
        y = graph.If(graph.input("c", [], "bool"), then_branch=branches[0], else_branch=branches[1])
    else:
        y = graph.Expand(x, huge) if maker == "Expand" else graph.ConstantOfShape(huge)
    path = graph.save(tmp_path / "m.onnx", graph.ReduceSum(graph.Add(x, y)))
    with pytest.raises(InputError, match="takes 4 TiB, past the limit of 16 GiB"):
        load_graph(source_of(path, graph.values, limits=Limits()))


def test_uploads(open_store, tmp_path):
    variables = {"UPLOAD_BYTES": "20kB", "ARCHIVE_MEMBERS": "2", "UNPACKED_BYTES": "1MB"}
    store = open_store(**{f"TUNERY_MAX_{name}": value for name, value in variables.items()})
    api = client_of(store)
    np.savez_compressed(samples := io.BytesIO(), x=np.zeros(2 * 10**6, np.int8))
    samples.seek(0)

    large = api.post("/v1/models", data={"file": (io.BytesIO(bytes(20_000)), "f")})
    many = api.post("/v1/models", data={"file": [(io.BytesIO(b"x"), "f") for _ in range(9)]})
    packed = api.post("/v1/samples", data={"inputs": (samples, "x.npz")})

    assert upload(api, small_cnn(tmp_path / "m.onnx")[0]).status_code == 201
    assert_problem(large, 413, "upload_too_large", "TUNERY_MAX_UPLOAD_BYTES")
    assert_problem(many, 422, "limit_exceeded", "TUNERY_MAX_ARCHIVE_MEMBERS")
    assert_problem(packed, 422, "limit_exceeded", "TUNERY_MAX_UNPACKED_BYTES")
    assert not list(store.settings.scratch.iterdir())


def test_jobs(open_store):
    store = open_store(TUNERY_MAX_BUDGET_S="5m", TUNERY_MAX_TENSOR_BYTES="4KiB")
    api = client_of(store, "p")
    add_model(store, shape=["n", "m"])

    def submit(shape, **tuning):
        return api.post("/v1/jobs", json={"model": "m", "shapes": {"x": shape}, "tuning": tuning})

    assert submit([32, 32], budget_s=300).status_code == 201
    assert_problem(submit([32, 32], budget_s=301), 422, "limit_exceeded", "TUNERY_MAX_BUDGET_S")
    assert submit(["?", f"..{2**31 - 1}"]).status_code == 201
    for shape in ([32, 33], [2**31 - 1] * 2, ["32..", "33.."]):
        assert_problem(submit(shape), 422, "limit_exceeded", "TUNERY_MAX_TENSOR_BYTES")


def test_a_job_with_no_budget_keeps_to_the_limit_and_is_not_refused(open_store):
    store = open_store(TUNERY_MAX_BUDGET_S="1m")
    api = client_of(store, "p")
    add_model(store)
    jobs = [api.post("/v1/jobs", json={"model": "m", "tuning": t}) for t in ({}, {"trials": 9})]
    budgets = [store.jobs.get("p", job.json["id"]).request.tuning.budget_s for job in jobs]
    assert budgets == [None, 60]


def test_a_full_queue_holds_up_neither_hits_nor_other_projects(open_store):
    store = open_store(TUNERY_MAX_QUEUED_JOBS="2")
    ours, theirs = client_of(store, "p"), client_of(store, "other")
    store.workers.register("w", HOST, 60)
    succeeded_job(store, b"code")
    add_model(store, "other")
    miss = {"model": "m", "threads": 77}

    *accepted, refused = [ours.post("/v1/jobs", json=miss) for _ in range(3)]

    assert_problem(refused, 429, "queue_full", "TUNERY_MAX_QUEUED_JOBS")
    assert ours.post("/v1/jobs", json={"model": "m"}).json["state"] == "succeeded"
    assert theirs.post("/v1/jobs", json=miss).status_code == 201
    ours.post(f"/v1/jobs/{accepted[0].json['id']}/cancel")
    assert ours.post("/v1/jobs", json=miss).status_code == 201


def test_each_project_has_its_own_rate(open_store, monkeypatch):
    store, now = open_store(TUNERY_MAX_REQUESTS_PER_S="2"), [0.0]
    monkeypatch.setattr("tunery_api.rate_limit.monotonic", lambda: now[0])
    api = client_of(store, "p")
    theirs = {"Authorization": f"Bearer {store.tokens.create('other', 'reader')[1]}"}

    *admitted, refused = [api.get("/v1/jobs") for _ in range(3)]

    assert_problem(refused, 429, "rate_limited", "TUNERY_MAX_REQUESTS_PER_S")
    admitted += [api.get("/v1/jobs", headers=theirs), api.get("/healthz")]
    now[0] += int(refused.headers["Retry-After"])
    assert {response.status_code for response in [*admitted, api.get("/v1/jobs")]} == {200}
