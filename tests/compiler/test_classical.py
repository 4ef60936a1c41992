"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import itertools

import numpy as np
import onnx
import pytest
from onnx.numpy_helper import from_array

import tunery
from tests.compiling import open_source, unverified_source
from tests.graphs import Graph, run_onnxruntime
from tunery_compiler.frontend.loading import load_graph

ML = "ai.onnx.ml"
MODES = ["LEQ", "LT", "GTE", "GT", "EQ", "NEQ"]
STEPS = [-np.inf, -1, 0, 0.5, 1, 2, np.inf]  # Data and thresholds share them, so that they tie.


def saved(graph, outputs, folder, opset=3):
    model = graph.model()
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    for imported in model.opset_import:
        imported.version = opset if imported.domain == ML else imported.version
    onnx.save(model, folder / "m.onnx")
    return open_source(folder / "m.onnx", graph.values)


def check(graph, outputs, folder, opset=3, threads=1):
    """With all rows and with one. With none, it only has to run."""
    source = saved(graph, outputs, folder, opset)
    model = tunery.load(unverified_source(source, folder / "out", threads))
    for rows in (None, 1):
        inputs = {name: values[:rows] for name, values in graph.values.items()}
        found, expected = model.run(inputs), run_onnxruntime(source.model, inputs)
        for name, wanted in expected.items():
            np.testing.assert_allclose(found[name], wanted, 1e-4, 2e-5, err_msg=name, strict=True)
    nothing = model.run({name: values[:0] for name, values in graph.values.items()})
    assert not any(map(len, nothing.values()))
    return model


def rows_of(graph, name="x", dtype="float32", among=None, features=4):
    shape = [150, features]
    values = None if among is None else graph.random.choice(among, shape)
    return graph.input(name, shape, dtype, declared=["rows", features], values=values)


def forest(graph, role, trees, targets, weights=(-1, 1), each=None):
    """Uneven trees with all modes. A leaf has weights for `each` of the targets, by default all."""
    random, nodes, leaves = graph.random, [], []

    for tree in range(trees):
        depths = [0]
        for number, depth in enumerate(depths):
            if depth == 4 or random.random() < 0.1 * depth:
                nodes.append((tree, number, "LEAF", 0, 0.0, 0, 0, 0))
                chosen = random.choice(targets, each or len(targets), replace=False)
                leaves.extend((tree, number, int(n), random.uniform(*weights)) for n in chosen)
                continue
            test = f"BRANCH_{random.choice(MODES)}", int(random.integers(4)), random.choice(STEPS)
            ways = int(random.integers(2)), len(depths) + 1, len(depths)
            nodes.append((tree, number, *test, *ways))
            depths += [depth + 1] * 2
    names = "treeids nodeids modes featureids values missing_value_tracks_true truenodeids"
    names = [f"nodes_{name}" for name in f"{names} falsenodeids".split()]
    names += [f"{role}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    columns = (*zip(*nodes, strict=True), *zip(*leaves, strict=True))
    return {"domain": ML, **dict(zip(names, map(list, columns), strict=True))}


def test_regression_trees_of_every_mode_aggregate_and_type(tmp_path):
    g = Graph()
    x = rows_of(g, among=[*STEPS, np.nan])
    wide = rows_of(g, "wide", "float64", [1, 1 + 1e-12, 0.5, np.nan])
    precise = forest(g, "target", 3, [0])
    precise["nodes_values_as_tensor"] = from_array(np.add(precise.pop("nodes_values"), 1e-12))
    forms = [
        (x, forest(g, "target", 19, [0]), 1, "SUM", "LOGISTIC"),
        (x, forest(g, "target", 2, [0, 1, 2], each=1), 3, "MIN", "SOFTMAX_ZERO"),
        (x, forest(g, "target", 1, range(11), each=3), 11, "MAX", "NONE"),
        (x, forest(g, "target", 8, [0, 1], (0.01, 0.4)), 2, "AVERAGE", "PROBIT"),
        (wide, precise, 1, "SUM", "NONE"),
    ]
    outputs = [
        g.TreeEnsembleRegressor(
            data,
            **trees,
            n_targets=targets,
            aggregate_function=aggregate,
            post_transform=transform,
            base_values=None if aggregate == "MIN" else [0.05] * targets,
        )
        for data, trees, targets, aggregate, transform in forms
    ]
    check(g, outputs, tmp_path, threads=2)


def test_classifying_trees_follow_onnx_runtimes_rules_for_two_classes(tmp_path):
    g, outputs = Graph(), []
    x = rows_of(g, among=[*STEPS, np.nan])
    forms = [
        (3, forest(g, "class", 1, [0, 1, 2], each=1), None, "NONE"),
        (3, forest(g, "class", 1, [0, 1, 2]), [0.1, 0.2, 0.3], "SOFTMAX"),
        (2, forest(g, "class", 1, [0, 1]), None, "LOGISTIC"),
        (2, forest(g, "class", 1, [0, 1], each=1), [0.1, 0.2], "NONE"),
        (2, forest(g, "class", 1, [1], (0, 1)), [0.1], "NONE"),
        (2, forest(g, "class", 1, [0]), [0.1, 0.2], "NONE"),
    ]
    for weights, transform in itertools.product([(0, 1), (-1, 1)], ["NONE", "LOGISTIC"]):
        forms.append((2, forest(g, "class", 1, [0], weights), [0.1], transform))
    for classes, trees, base, transform in forms:
        settings = {"base_values": base, "post_transform": transform, "outputs": 2}
        labels = [7, 5, 9][:classes]
        outputs += g.TreeEnsembleClassifier(x, **trees, classlabels_int64s=labels, **settings)
    check(g, outputs, tmp_path)


def test_the_trees_of_opset_5_ask_for_members_of_sets(tmp_path):
    g = Graph()
    x = rows_of(g, among=[-3.5, -0.5, 0, 1, 1.5, 2, 3, 50, 50.5, 51, np.nan])
    sets = [1, 3, 1.5, np.nan, 50, 0, -3, 2, np.nan, 2, np.nan]
    y = g.TreeEnsemble(
        x,
        domain=ML,
        n_targets=2,
        aggregate_function=0,
        post_transform=1,
        tree_roots=[3, 0],
        nodes_modes=from_array(np.uint8([6, 6, 2, 6])),
        nodes_featureids=[0, 1, 2, 3],
        nodes_splits=from_array(np.float32([0, 0, 1.5, 0])),
        nodes_missing_value_tracks_true=[0, 1, 1, 0],
        nodes_truenodeids=[2, 0, 2, 4],
        nodes_trueleafs=[0, 1, 1, 1],
        nodes_falsenodeids=[1, 1, 3, 5],
        nodes_falseleafs=[0, 1, 1, 1],
        membership_values=from_array(np.float32(sets)),
        leaf_targetids=[0, 1, 0, 1, 1, 0],
        leaf_weights=from_array(g.weights(6)),
    )
    check(g, [y], tmp_path, opset=5)


def test_linear_models_and_support_vector_machines(tmp_path):
    g = Graph()
    x = rows_of(g)

    def some(count):
        return (g.weights(count) / 2).tolist()

    def machine(classes, kernel, **more):
        pairs = classes * (classes - 1) // 2
        return g.SVMClassifier(
            x,
            **common,
            classlabels_ints=[7, 5, 9, 3][:classes],
            kernel_type=kernel,
            kernel_params=[0.3, 0.2, 3.0],
            vectors_per_class=[20, 3, 9, 5][:classes],
            support_vectors=some(4 * (count := sum([20, 3, 9, 5][:classes]))),
            coefficients=some(count * (classes - 1)),
            rho=some(pairs),
            **more,
        )

    common = {"domain": ML, "outputs": 2}
    line = {"coefficients": some(4), "intercepts": [0.1], "classlabels_ints": [7, 5], **common}
    planes = {"coefficients": some(12), "intercepts": some(3)}
    curve = {"support_vectors": some(20), "coefficients": some(5), "n_supports": 5, "rho": [0.1]}
    outputs = [
        *g.LinearClassifier(x, **line),
        *g.LinearClassifier(x, **line, post_transform="LOGISTIC"),
        *g.LinearClassifier(x, **planes, **common, classlabels_ints=[7, 5, 9], multi_class=1),
        g.LinearRegressor(x, **planes, targets=3, post_transform="SOFTMAX", domain=ML),
        *machine(4, "RBF", prob_a=some(6), prob_b=some(6)),
        *machine(3, "POLY"),
        *machine(2, "SIGMOID"),
        *g.SVMClassifier(
            x,
            **common,
            classlabels_ints=[7, 5],
            coefficients=some(8),
            rho=[0.1],
            kernel_params=some(3),
        ),
        g.SVMRegressor(x, **curve, kernel_params=some(3), one_class=1, domain=ML),
        g.CDist(x, g.weights(5, 4), metric="euclidean", domain="com.microsoft"),
    ]
    check(g, outputs, tmp_path)


def test_features_are_scaled_filled_in_picked_and_encoded(tmp_path):
    g = Graph()
    x, gaps = rows_of(g, among=[-1.5, 0, 2]), rows_of(g, "gaps", among=[np.nan, 1, 2.5])
    whole = rows_of(g, "whole", "int64", [1, 2**40, 2**40 + 1])
    places = g.input("places", [150], "int64", declared=["rows"], values=np.arange(150) % 3)
    four = [1.0, 2.0, 3.0, 4.0]
    outputs = [
        g.Scaler(whole, offset=four, scale=four, domain=ML),
        *(g.Normalizer(x, norm=norm, domain=ML) for norm in ("MAX", "L1", "L2")),
        g.Binarizer(x, threshold=-1.5, domain=ML),
        g.Imputer(gaps, imputed_value_floats=four, replaced_value_float=np.nan, domain=ML),
        g.Imputer(whole, imputed_value_int64s=[9], replaced_value_int64=2**40, domain=ML),
        g.ArrayFeatureExtractor(x, [[3], [0]], domain=ML),
        g.Transpose(g.ArrayFeatureExtractor([7, 5, 9], places, domain=ML)),
        g.FeatureVectorizer(x, gaps, inputdimensions=[3, 6], domain=ML),
        g.OneHotEncoder(gaps, cats_int64s=[2, 0, 1, 2], domain=ML),
        g.OneHotEncoder(whole, cats_int64s=[2**40 + 1, 1, 2**40], zeros=0, domain=ML),
        g.LabelEncoder(gaps, keys_floats=[np.nan, 2.5, 2.5], values_int64s=[4, 5, 6], domain=ML),
        g.LabelEncoder(
            whole, keys_int64s=[2**40], values_floats=[0.5], default_float=3.0, domain=ML
        ),
    ]
    model = check(g, outputs, tmp_path, opset=4)
    with pytest.raises(tunery.InputError, match=r"OneHotEncoder node .* none of its categories"):
        model.run(g.values | {"whole": g.values["whole"] + 2})
    with pytest.raises(tunery.InputError, match=r"ArrayFeatureExtractor node .* is negative"):
        model.run(g.values | {"places": g.values["places"] - 1})


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"nodes_truenodeids": [0, 0, 0]}, "a tree has a cycle"),
        ({"nodes_truenodeids": [3, 0, 0]}, "a node that is missing"),
        ({"nodes_featureids": [4, 0, 0]}, "5 features or more"),
        ({"nodes_featureids": [-1, 0, 0]}, "a feature is negative"),
        ({"nodes_nodeids": [0, 1]}, "nodes_nodeids has 2 values, not 3"),
        ({"target_ids": [0, 1]}, "none of its 1 targets"),
    ],
)
def test_a_tree_that_would_leave_its_tables_or_never_end_is_refused(change, problem, tmp_path):
    g = Graph()
    stump = {
        "nodes_treeids": [0, 0, 0],
        "nodes_nodeids": [0, 1, 2],
        "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"],
        "nodes_featureids": [0, 0, 0],
        "nodes_values": [0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0],
        "nodes_falsenodeids": [2, 0, 0],
        "target_treeids": [0, 0],
        "target_nodeids": [1, 2],
        "target_ids": [0, 0],
        "target_weights": [1.0, 2.0],
    }
    y = g.TreeEnsembleRegressor(rows_of(g), **stump | change, n_targets=1, domain=ML)
    with pytest.raises(tunery.InputError, match=problem):
        load_graph(saved(g, [y], tmp_path))
