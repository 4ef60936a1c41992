"""The inputs that a set of shapes is verified with: at its typical sizes, and at others."""

import contextlib
from dataclasses import replace

import onnx_ir as ir

from tunery.errors import InputError
from tunery_compiler.frontend.loading import load_graph
from tunery_compiler.frontend.source import Source
from tunery_compiler.measuring.forked import CallFailed, Forked
from tunery_compiler.verification.data_sizes import with_data_sizes
from tunery_compiler.verification.reference import Case, Reference, reference_case
from tunery_compiler.verification.sizes import Activations, Sizes, SizeSearch, with_typical

_MOST_TRIES, _MOST_HANGS = 100, 6
_PATIENCE_S, _SLOWEST_ELEMENTS_PER_S = 10, 2e6


def case_of(source: Source, graph: ir.Graph | None = None) -> Case:
    """With a `graph`, the case's source also has the sizes that depend on data."""
    case = _case_of(source, graph)
    if graph is None:
        return case
    return replace(case, source=with_data_sizes(case.source, graph, case.inputs))


def _case_of(source: Source, graph: ir.Graph | None) -> Case:
    """If the reference rejects the typical sizes, the case's source has others."""
    if not any(spec.is_open for spec in source.inputs):
        return reference_case(source, graph)
    graph = load_graph(source).graph if graph is None else graph
    reference = Reference(source, graph)
    try:
        case = reference.typical_case()
    except InputError as error:
        if error.code != "samples_required":
            raise
        with contextlib.closing(_Tries(reference, graph)) as tries:
            if (sizes := tries.search.other_typical()) is None:
                raise
        moved = replace(source, shape_sets=[with_typical(source.inputs, sizes)])
        reference = Reference(moved, graph)
        case = reference.typical_case()
    if not reference.can_load():
        return case
    with contextlib.closing(_Tries(reference, graph)) as tries:
        return replace(case, others=tuple(filter(None, map(tries.case, tries.search.to_verify()))))


class _Tries:
    """ONNX Runtime can crash or hang on a size such as 0. So a fork runs the loaded session."""

    def __init__(self, reference: Reference, graph: ir.Graph) -> None:
        self._fork, self._activations = Forked(lambda: reference, threads=1), Activations(graph)
        self._cases: dict[tuple[int, ...], Case | None] = {}
        self._hangs = 0
        self.search = SizeSearch(reference.inputs, self._activations, lambda s: bool(self.case(s)))

    def case(self, sizes: Sizes) -> Case | None:
        key = tuple(sizes.values())
        if key not in self._cases and len(self._cases) < _MOST_TRIES and self._hangs < _MOST_HANGS:
            self._cases[key] = None
            limit_s = _PATIENCE_S + sum(self._activations.elements(sizes)) / _SLOWEST_ELEMENTS_PER_S
            try:
                self._cases[key] = self._fork.call(limit_s, Reference.case_at, sizes)
            except CallFailed as failure:
                self._hangs += failure.status == "timeout"
        return self._cases.get(key)

    def close(self) -> None:
        self._fork.close()
