"""An Einsum of several operands becomes a MatMul for each pair, between transposes.

Batch axes stay apart, so that attention is found as if the model had MatMuls.
"""

import itertools
import string
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tunery_compiler.graph import nodes
from tunery_compiler.graph.rewrite import Rewrite
from tunery_compiler.graph.shape_rules import equation_of, label_sizes
from tunery_compiler.operators.equations import Equation, Label
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim


@dataclass(frozen=True, eq=False)
class _Term:
    value: ir.Value
    labels: list[Label]


def expand_einsum(graph: ir.Graph) -> None:
    for node in nodes.find(graph, "Einsum"):
        values = nodes.operands(node)
        is_plain = nodes.suits_templates(node) and all(map(nodes.has_elements, values))
        if is_plain and len(values) > 1 and (equation := equation_of(node)):
            _Contraction(node, equation).lower()


class _Contraction:
    def __init__(self, node: ir.Node, equation: Equation) -> None:
        self._rewrite, self._sizes = Rewrite(node), label_sizes(node, equation)
        self._terms = list(map(_Term, nodes.operands(node), equation.operands))
        self._wanted = equation.result

    def lower(self) -> None:
        self._terms = list(map(self._without_broadcasts, self._terms))
        self._terms = [self._summed(term, self._needed_beside(term)) for term in self._terms]
        while len(self._terms) > 1:
            pair = min(itertools.combinations(self._terms, 2), key=self._work)
            product = self._product(*pair)
            self._terms = [product, *(term for term in self._terms if term not in pair)]
        self._rewrite.finish(self._arranged(self._terms[0], *([each] for each in self._wanted)))

    def _without_broadcasts(self, term: _Term) -> _Term:
        """An axis of 1 is dropped if its label has another size."""
        pairs = zip(term.labels, nodes.shape(term.value), strict=True)
        kept = {
            n: each for n, each in enumerate(pairs) if each[1] != 1 or self._sizes[each[0]] == 1
        }
        value = self._rewrite.reshape(term.value, [size for _, size in kept.values()])
        labels = [label for label, _ in kept.values()]
        return _Term(self._rewrite.broadcast(value, [self._sizes[n] for n in labels]), labels)

    def _needed_beside(self, *terms: _Term) -> set[Label]:
        others = (other.labels for other in self._terms if other not in terms)
        return set(self._wanted).union(*others)

    def _summed(self, term: _Term, needed: Collection[Label]) -> _Term:
        """With its diagonals taken, and summed along the labels that only it has."""
        kept = [label for label in dict.fromkeys(term.labels) if label in needed]
        return term if kept == term.labels else self._einsum([term], kept)

    def _einsum(self, terms: Sequence[_Term], result: list[Label]) -> _Term:
        letters = dict(zip(self._sizes, string.ascii_letters, strict=False))
        *given, wanted = (
            "".join(letters[n] for n in labels) for labels in (*(t.labels for t in terms), result)
        )
        values, equation = (term.value for term in terms), f"{','.join(given)}->{wanted}"
        return _Term(self._rewrite.operator("Einsum", *values, equation=equation), result)

    def _work(self, pair: Sequence[_Term]) -> int:
        return dims.typical(self._size({label for term in pair for label in term.labels}))

    def _product(self, left: _Term, right: _Term) -> _Term:
        needed, order = self._needed_beside(left, right), [*self._wanted, *self._sizes].index

        def own(term: _Term, other: _Term) -> list[Label]:
            return [label for label in term.labels if label not in other.labels]

        def place(term: _Term, other: _Term) -> tuple[bool, int]:
            """Weights go right, to be packed. Else the side that spares a transpose does."""
            return term.value.const_value is not None, max(map(order, own(term, other)), default=-1)

        if place(left, right) > place(right, left):
            left, right = right, left
        shared = [label for label in left.labels if label in right.labels]
        batch = sorted((label for label in shared if label in needed), key=order)
        depth = [label for label in shared if label not in needed]
        rows, columns, outer = own(left, right), own(right, left), [[label] for label in batch]
        labels = [*batch, *rows, *columns]
        if not (depth and columns and (rows or right.value.const_value is not None)):
            # Each element is read once, which the default kernel does without any copy.
            return self._einsum([left, right], sorted(labels, key=order))
        first = self._arranged(left, *outer, rows, depth)
        second = self._arranged(right, *outer, depth, columns)
        product = self._rewrite.operator("MatMul", first, second)
        return _Term(self._rewrite.reshape(product, [self._sizes[n] for n in labels]), labels)

    def _arranged(self, term: _Term, *groups: list[Label]) -> ir.Value:
        """With one axis for each group of labels."""
        order = [term.labels.index(label) for group in groups for label in group]
        moved = self._rewrite.transpose(term.value, order)
        return self._rewrite.reshape(moved, list(map(self._size, groups)))

    def _size(self, labels: Collection[Label]) -> Dim:
        return dims.product(self._sizes[label] for label in labels)
