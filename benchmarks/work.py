"""How much arithmetic a model asks for, and where an artifact spends its time."""

from pathlib import Path

from benchmarks.models.writer import BenchmarkModel
from tunery import CompiledModel
from tunery.documents import InputTensor
from tunery.documents.manifest import GRAPH, Graph
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.frontend.source import Source
from tunery_compiler.graph import nodes
from tunery_compiler.measuring.artifact_race import kernel_seconds
from tunery_compiler.workloads import dims


def operations(model: BenchmarkModel) -> int:
    """Those of its convolutions and products, by their definition. Winograd needs fewer."""
    inputs = [
        InputTensor(name=n, dtype=a.dtype.name, shape=list(a.shape))
        for n, a in model.inputs.items()
    ]
    total: dims.Dim = 0
    for node in nodes.find(
        load_graph(Source(model.path, [inputs])).graph, "Conv", "MatMul", "Gemm"
    ):
        left, right = (nodes.shape(value) for value in nodes.operands(node)[:2])
        depth = dims.product(right[1:]) if node.op_type == "Conv" else left[-1]
        total += 2 * depth * dims.product(nodes.shape(node.outputs[0]))
    return dims.typical(total)


def slowest_kernels(
    compiled: CompiledModel, model: BenchmarkModel, artifact: Path, count: int
) -> list[str]:
    seconds = kernel_seconds(compiled, model.inputs)
    calls = Graph.model_validate_json((artifact / GRAPH).read_bytes()).variants[0].calls
    lines = []
    for name in sorted(seconds, key=seconds.__getitem__, reverse=True)[:count]:
        own = [call for call in calls if call.kernel == name]
        share = seconds[name] / sum(seconds.values())
        lines.append(f"{share:4.0%} {name} x{len(own)}, first for {own[0].nodes[0]}")
    return lines
