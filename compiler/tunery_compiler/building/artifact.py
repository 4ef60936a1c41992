"""Writes an artifact's files."""

from collections.abc import Mapping
from pathlib import Path

import tvm

from tunery.digests import FileDigest
from tunery.manifest import (
    GRAPH,
    LIBRARY,
    MANIFEST,
    PARAMS,
    RECORDS,
    Graph,
    Manifest,
    ManifestTarget,
    Variant,
)
from tunery.record_files import as_text
from tunery.types import FixedTensor
from tunery.versions import TUNERY_VERSION, compiler_version, tvm_version
from tunery_compiler.building.native import compile_objects
from tunery_compiler.building.program import ModelProgram
from tunery_compiler.building.relax_import import MAIN
from tunery_compiler.kernels.workloads import Workload
from tunery_compiler.target import Target
from tunery_compiler.tuning.history import Choice


def write_artifact(
    program: ModelProgram,
    inputs: list[FixedTensor],
    choices: Mapping[Workload, Choice],
    folder: Path,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    parameters, packed_sizes = {}, {}
    for position, (signature, weights) in enumerate(program.weights):
        packed = choices[signature.workload].candidate.pack(weights)
        parameters[f"weights{position}"] = tvm.runtime.tensor(packed)
        packed_sizes[signature] = packed.shape
    parameters |= {f"constant{n}": tensor for n, tensor in enumerate(program.constants)}
    tvm.runtime.save_param_dict_to_file(parameters, str(folder / PARAMS))

    functions = [
        program.kernel(
            signature, choices[signature.workload].candidate, packed_sizes.get(signature)
        )
        for signature in program.kernels
    ]
    program.export(compile_objects(functions, program.target), folder / LIBRARY)

    variant = Variant(
        function=MAIN,
        inputs=inputs,
        outputs=program.outputs,
        parameters=list(parameters),
        calls=program.calls,
    )
    (folder / GRAPH).write_text(Graph(variants=[variant]).model_dump_json(indent=1), "utf-8")
    records = [record for choice in choices.values() for record in choice.grounds]
    (folder / RECORDS).write_text(as_text(records), "utf-8")
    write_manifest(folder, _manifest(folder, program.target))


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
            threads=target.threads,
        ),
        versions={"tunery": TUNERY_VERSION, "compiler": compiler_version(), "tvm": tvm_version()},
    )
