"""Writes an artifact's files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import tvm

from tunery.arrays import Array
from tunery.documents.manifest import (
    GRAPH,
    LIBRARY,
    PARAMS,
    RANDOM_STATE,
    RECORDS,
    Default,
    Graph,
)
from tunery_common.record_files import as_text
from tunery_common.records import Record
from tunery_compiler.building.conversion import Weights
from tunery_compiler.building.manifest import ManifestWriter
from tunery_compiler.building.program import ModelProgram, Selection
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

    def add_state(self, values: Array) -> str:
        """No constant shares it, since a call replaces it."""
        self.tensors[RANDOM_STATE] = tvm.runtime.tensor(values)
        return RANDOM_STATE

    def add_default(self, values: Array) -> Default:
        name = self.add("constant", values) if values.size else None  # TVM reads no empty tensor.
        return Default(shape=list(values.shape), parameter=name)


def write_artifact(
    program: ModelProgram, selection: Selection, folder: Path, records: Iterable[Record] = ()
) -> ManifestWriter:
    """`records` are those that led to the selection."""
    folder.mkdir(parents=True, exist_ok=True)
    parameters, packed_types, variants = _Parameters(), {}, []
    for number, function in enumerate(program.functions):
        names = list[str]()
        for each in function.parameters:
            if isinstance(each, Weights):
                packed = each.packed(selection)
                packed_types[each] = TensorType.of(packed)
                names.append(parameters.add("weights", packed))
            elif function.is_random and not names:
                names.append(parameters.add_state(each))
            else:
                names.append(parameters.add("constant", each))
        defaults = {name: parameters.add_default(each) for name, each in function.defaults.items()}
        stored = {
            "parameters": names,
            "defaults": defaults,
            "calls": program.calls(selection, number),
        }
        variants.append(function.variant.model_copy(update=stored))
    tvm.runtime.save_param_dict_to_file(parameters.tensors, str(folder / PARAMS))

    (folder / LIBRARY).write_bytes(program.linked(selection, packed_types))

    (folder / GRAPH).write_text(Graph(variants=variants).model_dump_json(indent=1), "utf-8")
    (folder / RECORDS).write_text(as_text(records), "utf-8")
    templates = (selection[kernel.workload].template for kernel in program.called(selection))
    used = (feature for template in templates for feature in template.cpu_features)
    return ManifestWriter.start(folder, program.target, used, program.labels)
