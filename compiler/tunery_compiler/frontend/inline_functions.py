"""Replaces an operator by the function of simpler ones with which ONNX defines it."""

from typing import Any

import onnx
import onnx_ir as ir

from tunery.errors import unsupported_operators
from tunery_compiler.graph import nodes

RANDOM_OPERATORS = (
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)


def is_function(node: ir.Node) -> bool:
    schema = nodes.schema_of(node)
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def inline_function(node: ir.Node) -> None:
    """The new nodes come after it. Its inputs must have their types."""
    schema, graph = nodes.schema_of(node), node.graph
    assert schema is not None and graph is not None
    definition = _definition(node, schema)
    # It lists optional outputs that it does not compute.
    wanted = {name: v for name, v in zip(definition.output, node.outputs, strict=False) if v.name}
    definition.output[:] = wanted
    function = ir.serde.deserialize_function(definition)
    defaults = (each.default_value for each in schema.attributes.values())
    attributes = {a.name: ir.serde.deserialize_attribute(a) for a in defaults if a.name}
    attributes.update(node.attributes)

    body, inner = list(function), list(function.all_nodes())
    results = list(function.outputs)
    function.outputs.clear()
    given = dict(zip(function.inputs, [*node.inputs, *[None] * len(function.inputs)], strict=False))
    for each in inner:
        each.version = function.opset_imports[""]
        each.meta["sources"] = list(nodes.sources_of(node))
        for position, value in enumerate(each.inputs):
            if value in given:
                each.replace_input_with(position, given[value])
        for name, attribute in list(each.attributes.items()):
            if attribute.ref_attr_name is not None:
                del each.attributes[name]
                if found := attributes.get(attribute.ref_attr_name):
                    each.attributes[name] = ir.Attr(name, found.type, found.value)
        for output in each.outputs:
            output.name = output.name and nodes.new_name()
    function.remove(body)
    graph.insert_after(node, body)
    for output, result in zip(wanted.values(), results, strict=True):
        nodes.redirect(output, result)
    nodes.remove(node)


def _definition(node: ir.Node, schema: Any) -> onnx.FunctionProto:
    versions = [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]
    version = max((v for v in versions if v <= nodes.opset_of(node)), default=min(versions))
    if version in schema.function_opset_versions:
        return onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))
    types = [ir.serde.serialize_value(v).type if v else onnx.TypeProto() for v in node.inputs]
    try:
        text = schema.get_context_dependent_function_with_opset_version(
            version,
            ir.serde.serialize_node(node).SerializeToString(),
            [each.SerializeToString() for each in types],
        )
    except (RuntimeError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        text = b""
    if not (definition := onnx.FunctionProto.FromString(text)).node:
        form = f"{node.op_type} on inputs of these types and shapes"
        raise unsupported_operators({form: nodes.sources_of(node)})
    return definition
