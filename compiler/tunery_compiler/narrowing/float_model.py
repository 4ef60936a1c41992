"""The uploaded model, in a form whose layers are easy to take apart and to replace."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx import version_converter
from onnx_ir.passes import common

from tunery.documents import InputTensor, OpenSize
from tunery.errors import last_line
from tunery_compiler.frontend.loading import imported_opset, load_graph
from tunery_compiler.frontend.source import Source, as_onnx
from tunery_compiler.graph import nodes
from tunery_compiler.narrowing.budget import NothingToGain

_LEAST_OPSET, _LEAST_IR_VERSION = 13, 7  # They have bfloat16, and scales along an axis.
_LEAST_EXTERNAL_BYTES = 1024  # Shape inference reads the smaller tensors.


class FloatModel:
    """Its weights stay in a file of `folder`, which every model that is made from it shares."""

    def __init__(self, source: Source, folder: Path) -> None:
        self.path, self.loop_limit = folder / "float.onnx", source.loop_limit
        with as_onnx(replace(source, shape_sets=[_covering(source.shape_sets)])) as single:
            _save_simplified(single, self.path)
        self.proto = _upgraded(onnx.load(self.path, load_external_data=False))
        self.graph = self.proto.graph
        self.opset = next(o.version for o in self.proto.opset_import if o.domain in ("", "ai.onnx"))
        self.constants = {tensor.name: tensor for tensor in self.graph.initializer}
        self.readers = collections.defaultdict[str, list[onnx.NodeProto]](list)
        for node in self.graph.node:
            for name in dict.fromkeys(reads(node)):
                self.readers[name].append(node)

    def variant(
        self,
        members: Sequence[onnx.NodeProto],
        constants: Iterable[onnx.TensorProto],
        inputs: Iterable[onnx.ValueInfoProto],
        outputs: Iterable[onnx.ValueInfoProto],
    ) -> onnx.ModelProto:
        """A model of other nodes. It has those of its own and these `constants` that they read."""
        known, results = self.constants | {each.name: each for each in constants}, list(outputs)
        names = [*(name for node in members for name in reads(node)), *(v.name for v in results)]
        used = [known[name] for name in dict.fromkeys(names) if name in known]
        return onnx.ModelProto(
            ir_version=max(self.proto.ir_version, _LEAST_IR_VERSION),
            producer_name="tunery",
            opset_import=self.proto.opset_import,
            functions=self.proto.functions,
            metadata_props=self.proto.metadata_props,
            graph=onnx.helper.make_graph(members, "narrowed", list(inputs), results, used),
        )


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """With all that its subgraphs read."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (name for inner in attribute.g.node for name in reads(inner))
        yield from (value.name for value in attribute.g.output)


def _covering(shape_sets: Sequence[Sequence[InputTensor]]) -> list[InputTensor]:
    """One set that takes what any of them does, since a conversion from MXNet is for one set."""
    names: dict[tuple[int | OpenSize, ...], OpenSize] = {}

    def size(*sizes: int | OpenSize) -> int | OpenSize:
        if len(set(sizes)) == 1:
            return sizes[0]
        typical = sizes[0] if isinstance(sizes[0], int) else sizes[0].typical
        return names.setdefault(sizes, OpenSize(name=f"size{len(names)}", typical=typical))

    return [
        specs[0].model_copy(update={"shape": list(map(size, *(each.shape for each in specs)))})
        for specs in zip(*shape_sets, strict=True)
    ]


def _save_simplified(source: Source, path: Path) -> None:
    model = ir.load(source.model, format="protobuf")
    if not source.is_converted:
        common.InlinePass()(model)
    ir.external_data.set_base_dir(model.graph, source.model.absolute().parent)
    common.TopologicalSortPass()(model)
    common.RemoveInitializersFromInputsPass()(model)
    for position, node in enumerate(model.graph.all_nodes()):
        node.name = nodes.name_of(node, position)
    _mark_last_axes(model.graph, source)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    _fold_moves(model.graph)
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)
    data = f"{path.name}.data"
    ir.save(model, path, external_data=data, size_threshold_bytes=_LEAST_EXTERNAL_BYTES)


def _mark_last_axes(graph: ir.Graph, source: Source) -> None:
    """Else the upgrade would wrap a Softmax of unknown rank in reshapes, and hide its attention."""
    found = {node.name: node for node in nodes.find(graph, "Softmax", "LogSoftmax")}
    if not found or imported_opset(graph) >= _LEAST_OPSET:
        return
    for node in nodes.find(load_graph(source).graph, "Softmax", "LogSoftmax"):
        own, shape = found.get(nodes.sources_of(node)[0]), node.outputs[0].shape
        if own and shape is not None and nodes.attribute(own, "axis", 1) == len(shape) - 1:
            own.attributes["axis"] = ir.AttrInt64("axis", -1)


def _fold_moves(graph: ir.Graph) -> None:
    """Exporters leave them between a layer and its weights."""
    for node in list(nodes.find(graph, "Identity", "Transpose")):
        (given,), (result,) = nodes.operands(node), node.outputs
        if (data := nodes.constant(given)) is None or result.is_graph_output():
            continue
        if node.op_type == "Transpose":
            data = data.transpose(nodes.attribute(node, "perm"))
        folded = ir.Value(name=result.name)
        nodes.set_constant(folded, ir.tensor(data.copy(), name=result.name))
        result.replace_all_uses_with(folded)
        graph.remove(node, safe=True)
        graph.register_initializer(folded)


def _upgraded(model: onnx.ModelProto) -> onnx.ModelProto:
    opsets = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
    if max(opsets, default=0) >= _LEAST_OPSET:
        return model
    own = (node.op_type for node in model.graph.node if node.domain in ("", "ai.onnx"))
    if unknown := next((name for name in own if not onnx.defs.has(name, _LEAST_OPSET)), None):
        raise NothingToGain(
            f"Narrow layers need ONNX opset {_LEAST_OPSET}, which has no {unknown}. Export the "
            "model with a newer opset, and leave it unoptimised."
        )
    try:
        return version_converter.convert_version(model, _LEAST_OPSET)
    except Exception as error:
        raise NothingToGain(
            f"Narrow layers need ONNX opset {_LEAST_OPSET}, and the model cannot be converted to "
            f"it ({last_line(error)}). Export it with a newer opset."
        ) from error
