"""Chooses a target's executor, and takes its devices."""

import contextlib
from collections.abc import Callable, Iterator

from tunery_common.core_kinds import on_timing_cores
from tunery_common.cores import Cores
from tunery_compiler.codegen.tools import compile_cuda
from tunery_compiler.measuring.devices.executor import DeviceExecutor
from tunery_compiler.measuring.devices.inspection import probe
from tunery_compiler.measuring.devices.pool import DevicePool
from tunery_compiler.measuring.devices.sources import LocalGpu, TrackedDevices
from tunery_compiler.measuring.executor import Executor, LocalExecutor
from tunery_compiler.target import Target


@contextlib.contextmanager
def open_executor(
    target: Target, cores: Cores, on_wait: Callable[[bool], None] = lambda _: None
) -> Iterator[Executor | None]:
    """None if the target has no device. Tools or devices that cannot work fail here, at once."""
    if target.hardware.is_local and not target.is_gpu:
        with on_timing_cores():
            yield LocalExecutor(target, cores)
        return
    if target.hardware.gpu and target.hardware.gpu.api == "cuda":
        compile_cuda("__global__ void nothing() {}", target)
    probe(target, target.hardware.machine)  # It tries the linker, and every link inherits it.
    if not target.named.has_device:
        yield None
        return
    devices = target.setup.devices
    source = TrackedDevices(target, devices, cores, on_wait) if devices else LocalGpu(target)
    pool = DevicePool(source, cores)
    try:
        pool.check()
        yield DeviceExecutor(pool, cores, is_tracked=devices is not None)
    finally:
        pool.shrink(kept=0)
