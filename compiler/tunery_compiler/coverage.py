"""Which operators a model has, and whether the compiler takes it. Nothing is built."""

from collections import Counter
from pathlib import Path

from onnx_ir.passes import common
from pydantic import BaseModel

from tunery.errors import InputError, unsupported_operators
from tunery_common.hardware import detect_hardware
from tunery_compiler.building.program import ProgramWriter
from tunery_compiler.frontend.loading import imported_opset, load_graph
from tunery_compiler.frontend.reading import read_model
from tunery_compiler.frontend.source import Source, each_shape_set
from tunery_compiler.frontend.support import is_known, lacking_operators
from tunery_compiler.graph.nodes import operator_of
from tunery_compiler.graph.passes import optimise
from tunery_compiler.target import Target
from tunery_compiler.tuning.tasks import Structure, structure_of, tasks_of
from tunery_formats.mxnet import signature
from tunery_formats.mxnet.operators import OPERATORS
from tunery_formats.mxnet.symbol import VARIABLE, read_symbol
from tunery_formats.uploads import Upload


class OperatorUse(BaseModel):
    name: str
    nodes: int
    supported: bool


class Coverage(BaseModel):
    operators: list[OperatorUse]
    supported: bool
    by_name_only: bool  # With no shapes, an operator's attributes, types and sizes are not checked.
    problem: str | None = None
    kernels: int | None = None  # Tunable ones.


def coverage_of(source: Source) -> Coverage:
    """`source` may have no set of shapes."""
    counts, unknown = (
        _mxnet_operators(source.model) if source.params else _onnx_operators(source.model)
    )
    problem = kernels = None
    if source.shape_sets:
        # The full check knows better: an operator with constant inputs is folded away.
        lacking = set[str]()
        try:
            kernels = _count_kernels(source, lacking)
        except InputError as error:
            problem = error.message
        unknown = unknown if source.params else lacking
    operators = [
        OperatorUse(name=name, nodes=count, supported=name not in unknown)
        for name, count in counts.most_common()
    ]
    return Coverage(
        operators=operators,
        supported=not (problem or unknown),
        by_name_only=not source.shape_sets,
        problem=problem,
        kernels=kernels,
    )


def _count_kernels(source: Source, lacking: set[str]) -> int:
    target = Target(detect_hardware(), threads=1)
    writer, structure = ProgramWriter(target), Structure()
    for single in each_shape_set(source):
        model = load_graph(single)
        if forms := lacking_operators(model.graph):
            lacking.update(form.split()[0] for form in forms)
            raise unsupported_operators(forms)
        optimise(model.graph, target)
        structure += structure_of(model.graph)
        writer.add(model)
    return len(tasks_of(structure, target))


def _onnx_operators(path: Path) -> tuple[Counter[str], set[str]]:
    model = read_model(path)
    common.InlinePass()(model)
    counts, unknown = Counter[str](), set()
    for node in model.graph.all_nodes():
        node.version, name = imported_opset(model.graph), operator_of(node)
        counts[name] += 1
        if not is_known(node):
            unknown.add(name)
    return counts, unknown


def _mxnet_operators(path: Path) -> tuple[Counter[str], set[str]]:
    nodes = signature.needed_nodes(read_symbol(Upload(name=path.name, path=path)))
    counts = Counter(node.operator for node in nodes if node.operator != VARIABLE)
    return counts, counts.keys() - OPERATORS.keys()
