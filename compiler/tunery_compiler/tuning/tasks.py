"""A model's distinct workloads, each with the key of its records."""

import functools
import json
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from tunery_common.keys import json_digest
from tunery_common.records import PLAN, Entry, Record, workload_key
from tunery_common.versions import tvm_version
from tunery_compiler.graph.nodes import chain_of, is_storage_cast, kernel_of, operands
from tunery_compiler.kernels.candidates import Candidate, Candidates
from tunery_compiler.kernels.catalogue import templates_for
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.kernels.template import Template
from tunery_compiler.target import Target
from tunery_compiler.workloads import Chain, Workload


@dataclass(frozen=True)
class Task:
    workload: Workload
    target: Target
    calls: int  # In one run of the untuned model. That has either a chain or its layers.

    @functools.cached_property
    def subject(self) -> Entry:
        """All that a timing depends on, but for the kernel."""
        # JSON has no infinity, which may be the bound of a clip.
        workload = json.loads(json.dumps(self.workload.model_dump()), parse_constant=str)
        multiplies = "integers" if self.workload.multiplies_integers else self.workload.rounds
        target = self.target.identity(multiplies)
        versions = {"tvm": tvm_version()}
        key = workload_key(workload, target, versions)
        return Entry(key=key, workload=workload, target=target, versions=versions)

    @property
    def key(self) -> str:
        return self.subject.key

    @functools.cached_property
    def templates(self) -> list[Template[Any]]:
        return templates_for(self.workload, self.target)

    @functools.cached_property
    def auto_schedule(self) -> AutoScheduleTemplate:
        return AutoScheduleTemplate(self.workload, self.target)

    @functools.cached_property
    def candidates(self) -> Candidates:
        return Candidates(self.templates)

    @property
    def default(self) -> Candidate:
        return self.candidates.default

    def candidate_of(self, record: Record) -> Candidate | None:
        """None if its template is gone, has another version, or has no such knobs."""
        if record.template_id == self.auto_schedule.id:
            is_sound = self.auto_schedule.admits(record.knobs)
            return Candidate(self.auto_schedule, record.knobs) if is_sound else None
        return self.listed(record)

    def listed(self, record: Record) -> Candidate | None:
        """The same, among `candidates` alone, which is quick."""
        return self.candidates.find(record.template_id, record.knobs)

    def record(self, candidate: Candidate, device: str | None = None, **fields: Any) -> Record:
        return Record(
            **dict(self.subject),
            template=candidate.template.name,
            template_version=candidate.template.version,
            knobs=candidate.knobs,
            device=device or socket.gethostname(),
            **fields,
        )


# For each node, its workload or its operator, and the places of the nodes that feed it. Then for
# each chain, its workload and the places of its layers.
Structure = list[tuple[Workload | str, list[int | None]]]


def structure_of(graph: ir.Graph) -> Structure:
    """Storage casts are left out: they follow from the workloads."""
    places, structure = dict[ir.Node | None, int | None](), Structure()
    members = [node for node in graph.all_nodes() if not is_storage_cast(node)]
    places |= {node: number for number, node in enumerate(members)}
    for cast in filter(is_storage_cast, graph.all_nodes()):
        places[cast] = places.get(operands(cast)[0].producer())
    for node in members:
        work = kernel.workload if (kernel := kernel_of(node)) else node.op_type
        structure.append((work, [places.get(value.producer()) for value in operands(node)]))
    for node in members:
        if (chain := chain_of(node)) and node is chain.members[-1]:
            structure.append((chain.workload, [places[member] for member in chain.members]))
    return structure


def tasks_of(structure: Structure, target: Target) -> list[Task]:
    calls = Counter(work for work, _ in structure if not isinstance(work, str))
    for chain in [work for work in calls if isinstance(work, Chain)]:
        is_fused = Task(chain, target, calls[chain]).default.template.fuses_layers
        calls.subtract(list[Workload](chain.layers if is_fused else [chain]) * calls[chain])
    return [Task(workload, target, count) for workload, count in calls.items()]


def plan_subject(structure: Structure, tasks: Sequence[Task], target: Target) -> Entry:
    """Its key stands for the graph's structure, and through its workloads for the target."""
    keys: dict[Workload | str, str] = {task.workload: task.key for task in tasks}
    named = [[keys.get(work, work), places] for work, places in structure]
    key, versions = f"{PLAN}-{json_digest(named)}", {"tvm": tvm_version()}
    return Entry(key=key, workload={}, target=target.identity(), versions=versions)
