"""Walks a graph and its subgraphs: inlines functions and decided branches, infers, and folds."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from tunery.errors import InputError
from tunery_common.limits import Limits
from tunery_compiler.frontend.data_sizes import Measurer
from tunery_compiler.frontend.expansions import can_expand, expand
from tunery_compiler.frontend.inline_functions import inline_function, is_function
from tunery_compiler.frontend.sequence_loops import collect_concatenations, expand_sequence_map
from tunery_compiler.frontend.trip_counts import never_leaves_early
from tunery_compiler.graph import nodes
from tunery_compiler.graph.fold_constants import infer_and_fold
from tunery_compiler.graph.inference import IS_EMPTY, element_pattern
from tunery_compiler.kernels.routines.suppression import Suppression
from tunery_compiler.operators import CONVERTERS
from tunery_compiler.tensors.frame import is_misfit

# That of a tensor, or of a sequence's elements. An empty sequence has none yet.
_Pattern = list[int | None] | Literal["empty"] | None
_BRANCHES = ("then_branch", "else_branch")


@dataclass(frozen=True)
class Simplifier:
    limits: Limits | None
    measurer: Measurer | None

    def simplify(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            assert value.const_value is not None
            nodes.set_constant(value, value.const_value)
        self._measure(graph.inputs, graph)
        for node in graph:
            if isinstance(nodes.routine_of(node), Suppression):  # A flag for each box.
                nodes.set_shape(node.outputs[0], nodes.shape(nodes.operands(node)[0])[:2])
            elif not (nodes.routine_of(node) or nodes.is_own(node, nodes.MEASURE)):
                _simplify_node(graph, node, self)
                self._measure(node.outputs if node.graph else (), graph)
        _bypass_identities(graph)
        nodes.remove_dead_nodes(graph)

    def _measure(self, values: Sequence[ir.Value], graph: ir.Graph) -> None:
        if self.measurer:
            for value in values:
                self.measurer.measure(value, graph)


def _simplify_node(graph: ir.Graph, node: ir.Node, walk: Simplifier) -> None:
    for output in node.outputs:
        output.shape = None  # It was that of the export, which the pinned inputs may change.
    is_typed = all(value.type is not None for value in nodes.operands(node))
    if error := nodes.misfit_of(node):
        raise error
    if nodes.is_operator(node, "If"):
        _simplify_branches(graph, node, walk)
    elif nodes.is_operator(node, "Loop", "Scan"):
        _simplify_loop(node, walk)
    elif is_typed and nodes.is_operator(node, "SequenceMap"):
        expand_sequence_map(node, _body(node, "body", len(node.inputs), len(node.outputs)))
    elif is_typed and can_expand(node):
        expand(node, walk.measurer)
    else:
        infer_and_fold(node, walk.limits)
        if is_typed and node.graph and node.op_type not in CONVERTERS and is_function(node):
            inline_function(node)


def _body(node: ir.Node, name: str, inputs: int, outputs: int) -> ir.Graph:
    body = nodes.attribute(node, name)
    if not isinstance(body, ir.Graph) or (len(body.inputs), len(body.outputs)) != (inputs, outputs):
        raise nodes.invalid(node, f"its {name}", "it has other numbers of inputs or outputs")
    return body


def _simplify_branches(graph: ir.Graph, node: ir.Node, walk: Simplifier) -> None:
    branches = {name: _body(node, name, 0, len(node.outputs)) for name in _BRANCHES}
    condition = nodes.number(nodes.operands(node)[0])
    if condition is None:
        _simplify_open_branches(node, branches, walk)
    else:
        _inline_branch(graph, node, branches[_BRANCHES[not condition]])


def _simplify_open_branches(node: ir.Node, branches: dict[str, ir.Graph], walk: Simplifier) -> None:
    """One of them need not fit the shapes: a model may have a branch for each size of input."""
    fitting, errors = [], []
    for name, branch in branches.items():
        try:
            walk.simplify(branch)
            fitting.append(branch)
        except InputError as error:
            if not is_misfit(error):
                raise
            errors.append(error)
            nodes.release(list(branch.all_nodes()))
            node.attributes[name] = ir.AttrGraph(name, nodes.misfit(error, len(node.outputs)))
    if not fitting:
        raise errors[0]
    for output, *results in zip(node.outputs, *(each.outputs for each in fitting), strict=True):
        _describe(output, results[0], functools.reduce(_common, map(_pattern, results)))
        # A size that only one branch has may be one that it has measured.
        if len(results) == 2 and all(map(nodes.has_shape, results)) and output.shape is not None:
            pairs = zip(*map(nodes.shape, results), strict=True)
            nodes.set_shape(output, [size if size == other else None for size, other in pairs])


def _inline_branch(graph: ir.Graph, node: ir.Node, taken: ir.Graph) -> None:
    body, results = list(taken), list(taken.outputs)
    taken.outputs.clear()
    for value in taken.initializers.values():
        assert value.const_value is not None
        nodes.set_constant(value, value.const_value)
    own = [*taken.initializers.values(), *(value for each in body for value in each.outputs)]
    taken.initializers.clear()
    for value in own:  # Another branch may use the same names.
        value.name = value.name and nodes.new_name()
    taken.remove(body)
    graph.insert_after(node, body)
    for output, result in zip(node.outputs, results, strict=True):
        nodes.redirect(output, result)
    nodes.remove(node)


def _simplify_loop(node: ir.Node, walk: Simplifier) -> None:
    """A carried value keeps those of its first sizes that no round changes."""
    is_loop, is_batched = node.op_type == "Loop", nodes.opset_of(node) < 9
    inputs = nodes.operands(node) if not is_loop else [v for v in node.inputs[2:] if v]
    count = len(inputs) - (0 if is_loop else nodes.attribute(node, "num_scan_inputs", 0))
    body = _body(node, "body", len(inputs) + 2 * is_loop, len(node.outputs) + is_loop)
    if is_loop:
        for start in collect_concatenations(node, body):
            infer_and_fold(start)
        inputs = [value for value in node.inputs[2:] if value]
    patterns, rounds = [_pattern(value) for value in inputs], None
    if is_loop:
        for value, dtype in zip(body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
            value.shape = ir.Shape([1] if nodes.pattern(value) == [1] else [])
            value.dtype = dtype
    elif is_batched:
        patterns = [None] * len(inputs)
    else:
        axes = nodes.attribute(node, "scan_input_axes", [0] * (len(inputs) - count))
        for pattern, axis in zip(patterns[count:], axes, strict=False):
            if isinstance(pattern, list) and -len(pattern) <= axis < len(pattern):
                rounds = pattern.pop(axis)
    while True:
        for inner, outer, pattern in zip(body.inputs[2 * is_loop :], inputs, patterns, strict=True):
            _describe(inner, outer, pattern)
        after = _outcome(body, walk)[is_loop:]
        settled = [*map(_widened, patterns[:count], after), *patterns[count:]]
        if settled == patterns or not is_loop:
            break
        patterns = settled
    walk.simplify(body)
    if is_loop and never_leaves_early(node) and nodes.constant(node.inputs[0]) is not None:
        rounds = max(int(nodes.number(nodes.operands(node)[0]) or 0), 0)
    axes = nodes.attribute(node, "scan_output_axes", [0] * len(node.outputs))
    for n, (output, result) in enumerate(zip(node.outputs, body.outputs[is_loop:], strict=True)):
        pattern = patterns[n] if n < count else _pattern(result)
        if n >= count and isinstance(pattern, list):
            pattern.insert(axes[n - count] % (len(pattern) + 1), rounds)
        _describe(output, result, None if is_batched and not is_loop else pattern)


def _outcome(body: ir.Graph, walk: Simplifier) -> list[_Pattern]:
    """Tried on a copy, because folding relies on input shapes that may not hold."""
    trial = body.clone(allow_outer_scope_values=True)
    for old, new in zip(body.all_nodes(), trial.all_nodes(), strict=True):
        new.meta["sources"] = nodes.sources_of(old)
    walk.simplify(trial)
    patterns = [_pattern(value) for value in trial.outputs]
    for node in list(trial):
        nodes.remove(node)
    return patterns


def _pattern(value: ir.Value) -> _Pattern:
    return "empty" if value.meta.get(IS_EMPTY) else element_pattern(value)


def _common(one: _Pattern, other: _Pattern) -> _Pattern:
    if one == "empty" or other == "empty":
        return other if one == "empty" else one
    if one is None or other is None or len(one) != len(other):
        return None
    return [size if size == same else None for size, same in zip(one, other, strict=True)]


def _widened(before: _Pattern, after: _Pattern) -> _Pattern:
    """The rank stays, or the loop is refused later."""
    if before == "empty":
        return after
    return before and (_common(before, after) or [None] * len(before))


def _describe(value: ir.Value, like: ir.Value, pattern: _Pattern) -> None:
    value.type, value.shape = like.type, ir.Shape(pattern) if isinstance(pattern, list) else None
    value.meta[IS_EMPTY] = pattern == "empty"


def _bypass_identities(graph: ir.Graph) -> None:
    for node in list(nodes.find(graph, "Identity", "Dropout")):
        training = node.inputs[2] if len(node.inputs) > 2 else None
        if training is None or nodes.constant(training) == 0:
            nodes.redirect(node.outputs[0], nodes.operands(node)[0])
    for node in nodes.find(graph, "Cast", "Reshape", "Expand", "Concat"):
        data, result = nodes.operands(node)[0], node.outputs[0]
        if nodes.has_shape(data) and (data.type, data.shape) == (result.type, result.shape):
            nodes.redirect(result, data)
