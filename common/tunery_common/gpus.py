"""Detects this machine's GPU in another process, so that forks of this one can still use CUDA."""

import subprocess

from tunery.documents import Gpu
from tunery.hardware.gpus import first_gpu, load_driver
from tunery_common.processes import module_command

_DETECTING_S = 60


def detect_gpu() -> Gpu | None:
    if load_driver() is None:
        return None
    try:
        found = subprocess.run(module_command(__name__), capture_output=True, timeout=_DETECTING_S)
    except subprocess.TimeoutExpired:
        return None
    return Gpu.model_validate_json(found.stdout) if found.stdout else None


if __name__ == "__main__" and (_gpu := first_gpu()):
    print(_gpu.model_dump_json())
