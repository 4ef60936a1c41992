"""Whether this machine can run an artifact. Loading one that it cannot would crash the process."""

import platform

from tunery.documents import Gpu
from tunery.documents.manifest import Manifest
from tunery.errors import InputError
from tunery.hardware.cpu import cpu_features
from tunery.hardware.gpus import first_gpu
from tunery.runtime import native
from tunery.runtime.versions import tvm_version


def check_host(manifest: Manifest) -> None:
    target, built_with = manifest.target, manifest.versions.get("tvm")
    own = f"{platform.machine()}-linux-gnu"
    problem: str | None
    if built_with != tvm_version():
        problem = f"was built with TVM {built_with}, but {tvm_version()} is installed"
    elif target.triple != own:
        problem = f"was built for {target.triple}, but this machine is {own}"
    elif missing := sorted(set(target.features) - cpu_features()):
        problem = f"needs CPU features that this machine lacks: {', '.join(missing)}"
    else:
        problem = _gpu_problem(target.gpu) if target.gpu else None
    if problem:
        message = f"The artifact {problem}. Compile it for this host."
        raise InputError("incompatible_artifact", message)


def _gpu_problem(wanted: Gpu) -> str | None:
    if wanted.api != "cuda":
        found = native.ffi().get_global_func(f"device_api.{wanted.api}", allow_missing=True)
        return None if found else f"needs a TVM runtime with {wanted.api}, which this one lacks"
    if (own := first_gpu()) is None:
        return f"needs an NVIDIA GPU ({wanted.arch}), and this machine has none that works"
    if not own.can_run(wanted):
        return f"was built for {wanted.arch}, but this machine's {own.model} is {own.arch}"
    if cause := native.load_cuda_runtime():
        return f"needs CUDA 13's runtime, which Tunery's `cuda` extra installs ({cause})"
    return None
