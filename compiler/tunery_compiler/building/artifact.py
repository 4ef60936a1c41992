"""Writes an artifact's files."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunery.arrays import Array
from tunery.constants import VERSION
from tunery.digests import FileDigest
from tunery.documents.manifest import (
    GRAPH,
    LIBRARY,
    MANIFEST,
    PARAMS,
    RECORDS,
    Graph,
    Manifest,
    ManifestTarget,
)
from tunery.hardware.cpus import arm_hwcap
from tunery.runtime.versions import tvm_version
from tunery_common.record_files import as_text
from tunery_common.versions import compiler_version
from tunery_compiler.building.conversion import Weights
from tunery_compiler.building.program import ModelProgram
from tunery_compiler.target import Target
from tunery_compiler.tuning.records.history import Choice
from tunery_compiler.workloads import Workload
from tunery_compiler.workloads.signature import TensorType


class _Parameters:
    """Those with the same content are stored once, whichever sets of shapes they serve."""

    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self._names: dict[tuple[object, ...], str] = {}

    def add(self, kind: str, values: Array) -> str:
        values = np.asarray(values, order="C")
        key = values.dtype.name, values.shape, hashlib.sha256(values.reshape(-1).data).digest()
        if key not in self._names:
            self._names[key] = name = f"{kind}{len(self._names)}"
            self.tensors[name] = tvm.runtime.tensor(values)
        return self._names[key]


def write_artifact(program: ModelProgram, choices: Mapping[Workload, Choice], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parameters, packed_types, variants = _Parameters(), {}, []
    for function in program.functions:
        names = []
        for each in function.parameters:
            if isinstance(each, Weights):
                packed = choices[each.kernel.workload].candidate.pack(each.values)
                packed_types[each] = TensorType.of(packed)
                names.append(parameters.add("weights", packed))
            else:
                names.append(parameters.add("constant", each))
        variants.append(function.variant.model_copy(update={"parameters": names}))
    tvm.runtime.save_param_dict_to_file(parameters.tensors, str(folder / PARAMS))

    lineup = {workload: choice.candidate for workload, choice in choices.items()}
    (folder / LIBRARY).write_bytes(program.linked(lineup, packed_types))

    (folder / GRAPH).write_text(Graph(variants=variants).model_dump_json(indent=1), "utf-8")
    records = [record for choice in choices.values() for record in choice.grounds]
    (folder / RECORDS).write_text(as_text(records), "utf-8")
    write_manifest(folder, _manifest(folder, program.target))


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST).read_bytes())


def write_manifest(folder: Path, manifest: Manifest) -> None:
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1), "utf-8")


def _manifest(folder: Path, target: Target) -> Manifest:
    hardware = target.hardware
    return Manifest(
        files={name: FileDigest.of(folder / name) for name in (LIBRARY, PARAMS, GRAPH, RECORDS)},
        target=ManifestTarget(
            name=hardware.name,
            triple=hardware.triple,
            cpu=hardware.cpu,
            features=list(hardware.features),
            hwcap=arm_hwcap(hardware.features) if hardware.machine == "aarch64" else None,
            threads=target.threads,
            gpu=hardware.gpu,
            precision=target.precision,
        ),
        versions={"tunery": VERSION, "compiler": compiler_version(), "tvm": tvm_version()},
    )
