"""Takes a classifier's labels out of its graph. An artifact computes only tensors of numbers.

A ZipMap gives the tensor that it would label. An output of strings gives their indices.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunery.documents.manifest import Labels
from tunery.errors import InputError, unsupported_operators
from tunery_compiler.graph import nodes
from tunery_formats.onnx_files import ML, ZIP_MAP

_STRINGS = "classlabels_strings"
# What each calls the same list when it holds integers.
_CLASSIFIERS = {
    f"{ML}.LinearClassifier": "classlabels_ints",
    f"{ML}.SVMClassifier": "classlabels_ints",
    f"{ML}.TreeEnsembleClassifier": "classlabels_int64s",
}
# They pass on elements of their first input.
_MOVERS = (
    *("Flatten", "Gather", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"),
    f"{ML}.ArrayFeatureExtractor",
)


@dataclass(frozen=True)
class StringLabels:
    """`values` hold nothing but these labels. The first is where they come from."""

    labels: list[str]
    values: list[ir.Value]

    @property
    def outputs(self) -> list[ir.Value]:
        return [value for value in self.values if value.is_graph_output()]


def remove_labels(graph: ir.Graph) -> Labels:
    """Returns them, by the outputs' names."""
    labels = bypass_zip_maps(graph)
    for found in list(string_labels(graph)):
        labels |= {str(value.name): list(found.labels) for value in found.outputs}
        _use_indices(found)
    if strings := [value for value in graph.outputs if value.dtype == ir.DataType.STRING]:
        raise InputError(
            "unsupported_type",
            f"Output {strings[0].name!r} holds strings that are not a classifier's labels. "
            "Export the model with numbers in their place.",
        )
    return labels


def bypass_zip_maps(graph: ir.Graph) -> Labels:
    labels = Labels()
    for node in graph:
        if (node.domain, node.op_type) != (ML, ZIP_MAP):
            continue
        names = nodes.attribute(node, _STRINGS) or nodes.attribute(node, "classlabels_int64s")
        if not names or len(nodes.operands(node)) != 1:
            raise nodes.invalid(node, "its inputs and attributes", "it needs scores and labels")
        (value,) = _passed_on(node.outputs[0], "the result of a ZipMap", ())
        value.type, value.shape = ir.TensorType(ir.DataType.FLOAT), None
        if value.is_graph_output():
            labels[str(value.name)] = [_text(n) if isinstance(n, bytes) else n for n in names]
        node.domain, node.op_type = "", "Identity"
        node.attributes.clear()
    return labels


def string_labels(graph: ir.Graph) -> Iterator[StringLabels]:
    """Those of classifiers, and the constant lists in which other models look theirs up."""
    for value in (*graph.initializers.values(), *(v for node in graph for v in node.outputs[:1])):
        node = value.producer()
        if node and nodes.operator_of(node) in _CLASSIFIERS:
            names = nodes.attribute(node, _STRINGS)
        else:
            names = _constant_strings(value)
        if names:
            values = _passed_on(value, "strings", _MOVERS)
            yield StringLabels(list(map(_text, names)), values)


def _constant_strings(value: ir.Value) -> list[bytes]:
    node = value.producer()
    if node and not nodes.is_operator(node, "Constant"):
        return []
    if node and not node.attributes.keys() & {"value", "value_strings"}:
        return []
    tensor = ir.convenience.get_const_tensor(value)
    is_text = tensor is not None and tensor.dtype == ir.DataType.STRING
    return list(tensor.numpy().ravel()) if tensor is not None and is_text else []


def _text(label: str | bytes) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def _passed_on(source: ir.Value, what: str, movers: tuple[str, ...]) -> list[ir.Value]:
    """It and all that is made of it. Any node that would compute with it is refused."""
    values = [source]
    for value in values:
        for node, position in value.uses():
            name = nodes.operator_of(node)
            is_cast = name == "Cast" and nodes.attribute(node, "to") == ir.DataType.STRING
            if position or node.graph is not source.graph or not (name in movers or is_cast):
                raise unsupported_operators({f"{name} on {what}": nodes.sources_of(node)})
            values.append(node.outputs[0])
    return values


def _use_indices(found: StringLabels) -> None:
    first = dict(zip(reversed(found.labels), reversed(range(len(found.labels))), strict=True))
    indices, source = [first[label] for label in found.labels], found.values[0]
    node = source.producer()
    if node and (name := _CLASSIFIERS.get(nodes.operator_of(node))):
        del node.attributes[_STRINGS]
        node.attributes[name] = ir.AttrInt64s(name, indices)
    else:
        strings = ir.convenience.get_const_tensor(source)
        assert strings is not None
        tensor = ir.tensor(np.reshape(indices, strings.shape.numpy()), name=source.name)
        if node:
            node.attributes.clear()
            node.attributes["value"] = ir.AttrTensor("value", tensor)
        else:
            source.const_value = tensor
    for value in found.values:
        value.type = ir.TensorType(ir.DataType.INT64)
        if cast := nodes.producer(value, "Cast"):
            cast.attributes["to"] = ir.AttrInt64("to", ir.DataType.INT64)
