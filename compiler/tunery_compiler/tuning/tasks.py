"""A model's distinct workloads, each with the key of its records."""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from tunery.digests import json_digest
from tunery.records import PLAN
from tunery.versions import tvm_version
from tunery_compiler.graph.nodes import kernel_of, operands
from tunery_compiler.kernels.catalogue import Candidate, candidates_for, templates_for
from tunery_compiler.kernels.workloads import Workload
from tunery_compiler.target import Target


@dataclass(frozen=True)
class Task:
    workload: Workload
    target: Target
    calls: int  # In one run of the model.

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """All that a record's timing depends on, by the names of its fields."""
        templates = templates_for(self.workload, self.target)
        return {
            "workload": self.workload.model_dump(mode="json"),
            "target": self.target.hardware.identity(self.target.threads),
            "versions": {"tvm": tvm_version()} | {t.name: str(t.version) for t in templates},
        }

    @functools.cached_property
    def key(self) -> str:
        return json_digest(self.identity)

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        return candidates_for(self.workload, self.target)


def extract_tasks(graph: ir.Graph, target: Target) -> list[Task]:
    calls = Counter(kernel.workload for node in graph if (kernel := kernel_of(node)))
    return [Task(workload, target, count) for workload, count in calls.items()]


def plan_key(graph: ir.Graph, tasks: Sequence[Task]) -> str:
    """Stands for the graph's structure, and through its workloads for target and versions."""
    keys = {task.workload: task.key for task in tasks}
    places: dict[ir.Node | None, int] = {node: place for place, node in enumerate(graph)}
    structure = [
        [
            keys[kernel.workload] if (kernel := kernel_of(node)) else node.op_type,
            [places.get(value.producer()) for value in operands(node)],
        ]
        for node in graph
    ]
    return f"{PLAN}-{json_digest(structure)}"
