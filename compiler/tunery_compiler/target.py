"""What the compiler knows about the machine that it builds for."""

from dataclasses import dataclass, field
from typing import Any

from tunery.constants import Precision
from tunery_common.cpus import EXTENSIONS, LEVELS
from tunery_common.hardware import Hardware
from tunery_common.targets import NamedTarget, Setup

# What every GPU of each kind allows a block of threads. OpenCL's and Metal's are TVM's defaults.
_BLOCK_LIMITS = {"cuda": {"max_threads_per_block": 1024, "max_shared_memory_per_block": 48 * 1024}}


@dataclass(frozen=True)
class Target:
    hardware: Hardware
    threads: int
    setup: Setup = field(default_factory=Setup)
    precision: Precision = "float32"

    @property
    def named(self) -> NamedTarget:
        return NamedTarget(hardware=self.hardware, setup=self.setup)

    @property
    def is_gpu(self) -> bool:
        return self.hardware.gpu is not None

    @property
    def lanes(self) -> int:
        return LEVELS[self.hardware.level].lanes

    @property
    def registers(self) -> int:
        return LEVELS[self.hardware.level].registers

    @property
    def concurrency(self) -> int:
        """The threads that can really run at once."""
        return min(self.threads, self.hardware.cores)

    def identity(self, multiplies: str | None = None) -> dict[str, Any]:
        """With the extensions for the type that a kernel `multiplies`, and no others."""
        used = tuple(n for n in self.hardware.extensions if EXTENSIONS[n].multiplies == multiplies)
        hardware = self.hardware.model_copy(update={"extensions": used})
        return hardware.identity(self.threads, uses_extensions=multiplies is not None)

    def outgrows_cache(self, elements: Any, itemsize: int = 4) -> Any:
        """Whether so many values, a number or an expression, are more than a core's cache holds."""
        return itemsize * elements > self.hardware.l2_bytes

    @property
    def llvm(self) -> dict[str, Any]:
        return {"kind": "llvm", "mtriple": self.hardware.triple, "mcpu": self.hardware.level}

    @property
    def tvm(self) -> dict[str, Any]:
        """For the GPU, if there is one."""
        if (gpu := self.hardware.gpu) is None:
            return self.llvm | {"num-cores": self.concurrency}
        arch = {"arch": gpu.arch} if gpu.arch else {}
        return {"kind": gpu.api, "host": self.llvm, **arch, **_BLOCK_LIMITS.get(gpu.api, {})}
