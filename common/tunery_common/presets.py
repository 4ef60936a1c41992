"""The targets that need no configuration. Each is written like an entry of the targets file."""

from typing import Any

_GPU_HOST = {"cpu": "x86-64-v2"}  # It only launches kernels, so any will do.
_SERVER = {"cores": 4, "l2_kib": 1024}
_ANDROID = {"cpu": "cortex-a73", "system": "android"}

PRESETS: dict[str, dict[str, Any]] = {
    "x86-64-v3": {"cpu": "x86-64-v3", "cores": 4},
    "x86-64-v3-vnni": {"cpu": "x86-64-v3", "cores": 4, "extensions": ["avx_vnni"]},
    "x86-64-v4": _SERVER | {"cpu": "x86-64-v4"},
    "x86-64-v4-vnni": _SERVER | {"cpu": "x86-64-v4", "extensions": ["avx512_vnni"]},
    "x86-64-v4-bf16": _SERVER | {"cpu": "x86-64-v4", "extensions": ["avx512_vnni", "avx512_bf16"]},
    "graviton": _SERVER | {"cpu": "neoverse-n1", "model": "AWS Graviton"},
    "graviton3": _SERVER | {"cpu": "neoverse-v1", "model": "AWS Graviton3"},
    "raspberry-pi-4": {"cpu": "cortex-a72", "model": "Raspberry Pi 4", "cores": 4, "l2_kib": 256},
    "raspberry-pi-5": {"cpu": "cortex-a76", "model": "Raspberry Pi 5", "cores": 4},
    "android-arm64": _ANDROID | {"model": "Android arm64", "cores": 4, "l2_kib": 256},
    "jetson-orin": {"cpu": "cortex-a78ae", "gpu": "cuda", "arch": "sm_87", "model": "Jetson Orin"},
    "jetson-thor": {
        "cpu": "neoverse-v3ae",
        "gpu": "cuda",
        "arch": "sm_110",
        "model": "Jetson Thor",
    },
    **{
        f"cuda-sm{number}": _GPU_HOST | {"gpu": "cuda", "arch": f"sm_{number}"}
        for number in (75, 80, 86, 89, 90, 100, 120)
    },
    "opencl": _GPU_HOST | {"gpu": "opencl"},
    "android-opencl": _ANDROID | {"gpu": "opencl", "model": "Android OpenCL"},
    "metal": {"cpu": "apple-m1", "system": "macos", "gpu": "metal"},
}
