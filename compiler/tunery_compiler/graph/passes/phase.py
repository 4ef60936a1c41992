"""Runs a group of passes, and checks what they promise to those that follow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from tunery.errors import InputError, TuneryError, quoted
from tunery_compiler.graph import nodes
from tunery_compiler.tensors.frame import is_misfit

Pass = Callable[[ir.Graph], None]
Check = Callable[[ir.Node, set[ir.Node]], bool]  # Takes a node, and those of its graph before it.


@dataclass(frozen=True)
class Phase:
    name: str
    passes: Sequence[Pass]
    ensures: Sequence[Check]

    def run(self, graph: ir.Graph, is_subgraph: bool = False) -> None:
        for rewrite in self.passes:
            try:
                rewrite(graph)
            except InputError as error:
                # A branch need not fit. The node's converter refuses the runs that take it.
                if not (is_subgraph and is_misfit(error)):
                    raise
            nodes.remove_dead_nodes(graph)
        self._check(graph)

    def _check(self, graph: ir.Graph) -> None:
        earlier: set[ir.Node] = set()
        for node in graph:
            for check in self.ensures:
                if not check(node, earlier):
                    raise TuneryError(
                        "compiler_error",
                        f"The compiler failed on {node.op_type} node "
                        f"{quoted(nodes.sources_of(node))} (after the phase {self.name!r}, "
                        f"{check.__name__} does not hold).",
                    )
            earlier.add(node)
