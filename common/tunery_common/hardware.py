"""Describes a machine, and detects the one that this process runs on."""

import platform
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tunery.documents import Gpu
from tunery.errors import TuneryError
from tunery_common import cpus
from tunery_common.core_kinds import CoreKind, chosen_kind
from tunery_common.host_cpu import allowed_cores, cpu_features, first_core

_FALLBACK_L2_BYTES = 512 * 1024


class Hardware(BaseModel, frozen=True):
    cpu: str
    triple: str
    level: str
    features: tuple[str, ...]  # Of the level.
    extensions: tuple[str, ...] = ()
    l2_bytes: int
    cores: int
    gpu: Gpu | None = None
    # Of one of the operator's targets. A worker's own hardware has neither.
    label: str | None = None
    setup_digest: str | None = None

    @property
    def name(self) -> str:
        """The target name by which clients pick this hardware."""
        words = f"{self.cpu} {self.level} {self.cores}c"
        if self.gpu:
            words = f"{self.gpu.model} {self.machine}"
        plain = re.sub(r"\((r|tm)\)", "", words.lower())
        return self.label or re.sub(r"[^a-z0-9]+", "-", plain).strip("-")

    @property
    def machine(self) -> str:
        return self.triple.partition("-")[0]

    @property
    def is_local(self) -> bool:
        return self.label is None

    def identity(self, threads: int, uses_extensions: bool = False) -> dict[str, Any]:
        """All that a timing depends on. It counts the threads that can really run at once."""
        if gpu := self.gpu:  # Records are listed by `cpu`, which is whatever computes.
            return {"cpu": gpu.model, "gpu": gpu.api, "arch": gpu.arch, "threads": 1}
        fields = {"cpu", "triple", "level", "features", "l2_bytes"}
        fields |= {"extensions"} if uses_extensions else set()
        described = self.model_dump(mode="json", include=fields)
        return described | {"threads": min(threads, self.cores)}

    def launching(self, gpu: Gpu) -> "Hardware":
        """This machine as the host of its GPU. Machines with the same GPU are then alike."""
        level = "x86-64-v2" if self.machine == "x86_64" else "generic"
        return Hardware(
            cpu=level,
            triple=self.triple,
            level=level,
            features=cpus.LEVELS[level].features,
            l2_bytes=_FALLBACK_L2_BYTES,
            cores=1,
            gpu=gpu,
        )


def detect_hardware(root: Path = Path("/"), allowed: Collection[int] = ()) -> Hardware:
    """If the CPU has several kinds of core, it is described by the fastest that are `allowed`."""
    machine = platform.machine()
    if platform.system() != "Linux" or machine not in cpus.HOST_LEVELS:
        raise TuneryError(
            "unsupported_host",
            f"Tunery needs Linux on x86-64 or aarch64, not {platform.system()} on {machine}.",
        )
    present = cpu_features()
    least, *others = cpus.HOST_LEVELS[machine]
    level = [least, *(name for name in others if present >= set(cpus.LEVELS[name].features))][-1]
    kind = chosen_kind(root, allowed)
    return Hardware(
        cpu=_cpu_model(root, kind),
        triple=f"{machine}-linux-gnu",
        level=level,
        features=cpus.LEVELS[level].features,
        extensions=cpus.extensions_at(level, among=present),
        l2_bytes=_l2_bytes(root, kind.numbers[0] if kind else 0),
        cores=min(allowed_cores(), len(kind.numbers)) if kind else allowed_cores(),
    )


def _cpu_model(root: Path, kind: CoreKind | None) -> str:
    info = first_core((root / "proc/cpuinfo").read_text())
    if "cpu family" in info:
        # Clouds give several generations one marketing name.
        model = f"{info['model name']} ({info['cpu family']}/{info['model']})"
    elif kind and kind.design:
        model = f"Arm ({kind.design})"
    else:
        model = f"Arm ({info.get('CPU implementer')}/{info.get('CPU part')})"
    return f"{model}, {kind.name}" if kind else model


def _l2_bytes(root: Path, core: int) -> int:
    try:
        size = (root / f"sys/devices/system/cpu/cpu{core}/cache/index2/size").read_text()
        return int(size.strip().removesuffix("K")) * 1024
    except (OSError, ValueError):
        return _FALLBACK_L2_BYTES
