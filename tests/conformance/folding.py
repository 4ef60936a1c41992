"""Compares what folding makes of a node test with what its artifact computes."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tests.compiling import source_of
from tests.conformance import variations
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.graph import nodes
from tunery_compiler.kernels.routines.forest import Forest


def _is_left_to_run_time(node):
    is_forest = isinstance(nodes.routine_of(node), Forest)
    return is_forest or nodes.subgraphs(node) or "Sequence" in node.op_type


def assert_folds_to(outputs, test, inputs, folder):
    """When `inputs` are constants."""
    path = Path(folder, "constant.onnx")
    path.write_bytes(variations.folded(replace(test, inputs=inputs)).model)
    graph, about = load_graph(source_of(path, {})).graph, f"{test.name} on {inputs}"
    if any(map(_is_left_to_run_time, graph)):
        return
    for value, ran in zip(graph.outputs, outputs.values(), strict=True):
        folded = nodes.constant(value)
        assert folded is not None, about
        assert (folded.dtype, folded.shape) == (ran.dtype, ran.shape), about
        if ran.dtype.kind == "f":  # Tuned kernels sum in another order.
            scale = np.abs(ran[np.isfinite(ran)]).max(initial=0)
            bound = 8 * np.finfo(ran.dtype).eps * scale
            np.testing.assert_allclose(folded, ran, rtol=0, atol=bound, err_msg=about)
        else:
            np.testing.assert_array_equal(folded, ran, err_msg=about)
