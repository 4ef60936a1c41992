"""The uploaded model, as ONNX Runtime must have it to take and give what an artifact does."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir.passes import common

from tunery.documents.manifest import Labels
from tunery_compiler.frontend.labels import bypass_zip_maps, string_labels
from tunery_compiler.frontend.loading import imported_opset
from tunery_compiler.frontend.optional_inputs import take_defaults
from tunery_compiler.frontend.randomness import MAY_BE_RANDOM, is_random
from tunery_compiler.frontend.reading import read_model
from tunery_compiler.graph import nodes
from tunery_compiler.verification import draws
from tunery_compiler.verification.editing import serialised
from tunery_formats.onnx_files import ML, ZIP_MAP
from tunery_formats.onnx_without_weights import load_without_weights

_IR_VERSION_WITH_DEFAULTS = 4  # Before it, every initialiser was an input, and none could be fed.
_REMOVABLE = ("Cast", "Dropout", "Expand", "Identity", "Shape", "Size", "Slice")


@dataclass(frozen=True)
class ReferenceModel:
    altered: bytes | None  # None if the file does as it is.
    random_operators: tuple[str, ...]
    strings: Labels  # Those that an output has the indices of.


def reference_model(path: Path, inputs: Collection[str]) -> ReferenceModel:
    """`inputs` are the names that will be fed."""
    outline = load_without_weights(path, lambda *_: True)
    has_idle_loop = any(map(_is_idle_loop, _members(outline)))
    if not (has_idle_loop or _may_differ(outline, inputs, MAY_BE_RANDOM)):
        return ReferenceModel(None, (), {})
    model = _load(path, inputs)
    random = sorted({node.op_type for node in model.graph.all_nodes() if is_random(node)})
    model, strings = _adapted(model)
    if has_idle_loop:
        _keep_loops_busy(model.graph)
    is_altered = has_idle_loop or random or _may_differ(outline, inputs, ())
    return ReferenceModel(serialised(model) if is_altered else None, tuple(random), strings)


def rival_model(path: Path, inputs: Collection[str]) -> bytes | None:
    """For a race. It draws its own random numbers, and spends no time on a ZipMap."""
    if not _may_differ(load_without_weights(path, lambda *_: True), inputs, ()):
        return None
    model = _load(path, inputs)
    return serialised(model)


def load_typed(path: Path, inputs: Collection[str]) -> ir.Model:
    """With its functions inlined, and the types of its values as far as ONNX infers them."""
    model, _ = _adapted(_load(path, inputs))
    _infer(model)
    return model


def has_loops(path: Path) -> bool:
    outline = load_without_weights(path, lambda *_: True)
    return any(node.op_type == "Loop" for node in _members(outline))


def _is_idle_loop(node: onnx.NodeProto) -> bool:
    """Whether ONNX Runtime's optimiser might leave no node in its body."""
    if node.op_type != "Loop":
        return False
    bodies = [each.g for each in node.attribute]
    given = {value.name for body in bodies for value in body.input}
    work = (inner for body in bodies for inner in body.node if inner.op_type not in _REMOVABLE)
    return all(given.isdisjoint(inner.input) for inner in work)


def _keep_loops_busy(graph: ir.Graph) -> None:
    """ONNX Runtime can be stopped only between nodes. It runs those that nothing reads, too."""
    for loop in [node for node in graph.all_nodes() if nodes.is_operator(node, "Loop")]:
        for body in nodes.subgraphs(loop):
            body.append(ir.node("Neg", body.inputs[:1], outputs=[ir.Value(name=nodes.new_name())]))


def _may_differ(
    outline: onnx.ModelProto, inputs: Collection[str], operators: Collection[str]
) -> bool:
    graph = outline.graph
    return (
        any(tensor.name in inputs for tensor in graph.initializer)
        or any(v.type.tensor_type.elem_type == onnx.TensorProto.STRING for v in graph.output)
        or any(node.op_type == ZIP_MAP or node.op_type in operators for node in _members(outline))
    )


def _members(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return _all_nodes(node for each in (model.graph, *model.functions) for node in each.node)


def _all_nodes(members: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in members:
        yield node
        yield from _all_nodes(inner for each in node.attribute for inner in each.g.node)


def _load(path: Path, inputs: Collection[str]) -> ir.Model:
    model = read_model(path)
    common.InlinePass()(model)
    common.TopologicalSortPass()(model)
    take_defaults(model.graph, inputs)
    bypass_zip_maps(model.graph)
    model.ir_version = max(model.ir_version, _IR_VERSION_WITH_DEFAULTS)
    return model


def _adapted(model: ir.Model) -> tuple[ir.Model, Labels]:
    if any(map(is_random, model.graph.all_nodes())):
        if imported_opset(model.graph) < draws.LEAST_OPSET:
            proto = version_converter.convert_version(ir.to_proto(model), draws.LEAST_OPSET)
            model = ir.from_proto(proto)
        _infer(model)
        draws.repeat_draws(model.graph)
    return model, _look_up_strings(model.graph)


def _look_up_strings(graph: ir.Graph) -> Labels:
    """ONNX Runtime still chooses among the strings. Only then do they become indices."""
    strings = Labels()
    for found in list(string_labels(graph)):
        distinct = list(dict.fromkeys(found.labels))
        table: dict[str, Any] = {
            "cats_strings": distinct,
            "cats_int64s": list(map(found.labels.index, distinct)),
        }
        for value in found.outputs:
            strings[str(value.name)] = list(found.labels)
            index = ir.Value(name=value.name, type=ir.TensorType(ir.DataType.INT64))
            graph.append(ir.node("CategoryMapper", [value], table, domain=ML, outputs=[index]))
            graph.outputs[:] = [index if each is value else each for each in graph.outputs]
            value.name = nodes.new_name()
    return strings


def _infer(model: ir.Model) -> None:
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
