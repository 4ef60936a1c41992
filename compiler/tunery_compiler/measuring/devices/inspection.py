"""Whether a device is what its target says. Code for another would crash it, or be mistimed."""

import dataclasses
import functools
from typing import Any

import numpy as np
from tvm import relax, tirx

from tunery.errors import last_line
from tunery_common import cpus
from tunery_common.host_cpu import AT_HWCAPS, arm_features, x86_features
from tunery_common.rpc.device import START_THREADS
from tunery_common.targets import Setup
from tunery_common.versions import tvm_version
from tunery_compiler.codegen.embedding import Embedded
from tunery_compiler.codegen.native import compile_objects, library
from tunery_compiler.measuring.devices.session import DeviceSession
from tunery_compiler.target import Target
from tunery_compiler.tir.program import Program, as_index

_REPORT_BYTES = 8192  # The first core's part of /proc/cpuinfo fits.
_FASTEST_CORES = 1  # TVM's affinity mode kBig.


class Inspection:
    def __init__(self, session: DeviceSession) -> None:
        self._session, self._target = session, session.target

    def mismatch(self) -> str | None:
        """What is wrong with the device, as the end of a sentence. Starts its threads, if none."""
        if self._session.is_local:
            return self._gpu_mismatch()
        return self._cpu_mismatch() or self._threads_mismatch() or self._gpu_mismatch()

    def _cpu_mismatch(self) -> str | None:
        session, hardware = self._session, self._target.hardware
        try:
            module = self._probe(hardware.machine)
            session.call(module["vm_load_executable"])
        except Exception as error:
            for machine in cpus.HOST_LEVELS.keys() - {hardware.machine}:
                if self._loads(machine):
                    return f"is {machine}, but the target is {hardware.machine}"
            wanted = f"code for {hardware.triple} and TVM {tvm_version()}"
            return f"cannot load {wanted} ({last_line(error)})"
        if hardware.triple.endswith("macos"):
            return None
        report = session.send(np.zeros(_REPORT_BYTES // 8, np.uint64), session.cpu)
        session.call(module["describe"], report)
        found = session.fetch(report)
        if hardware.machine == "aarch64":
            present = arm_features(*map(int, found[:2]))
        else:
            present = x86_features(found.tobytes().decode(errors="replace"))
        missing = sorted({*hardware.features, *hardware.extensions} - present)
        return f"lacks the target's CPU features {', '.join(missing)}" if missing else None

    def _threads_mismatch(self) -> str | None:
        session, wanted = self._session, self._target.concurrency
        if wanted == 1:
            return None
        if start := session.function(START_THREADS):
            found = session.call(start, wanted)
        else:
            session.call(session.function("runtime.config_threadpool"), _FASTEST_CORES, wanted)
            found = session.call(session.function("runtime.NumThreads"))
        if found < wanted:
            return f"runs only {found} of the job's {wanted} threads at once (see `cores`)"
        return None

    def _gpu_mismatch(self) -> str | None:
        if (gpu := self._target.hardware.gpu) is None:
            return None
        device = self._session.device
        try:
            if not device.exist:
                return f"has no {gpu.api} GPU that its TVM runtime can use"
            self._session.fetch(self._session.send(np.zeros(1, np.float32)))
            arch = gpu.arch and f"sm_{device.compute_version.replace('.', '')}"
        except Exception as error:
            return f"cannot use its GPU ({last_line(error)})"
        return None if arch == gpu.arch else f"has an {arch} GPU, but the target is {gpu.arch}"

    def _loads(self, machine: str) -> bool:
        try:
            self._probe(machine)
        except Exception:
            return False
        return True

    def _probe(self, machine: str) -> Any:
        with self._session.working_here():
            code = probe(self._target, machine)
        return self._session.load(code)


@functools.cache
def probe(target: Target, machine: str) -> bytes:
    """A library for the least CPU of a kind, with a VM program and a function `describe`."""
    hardware = target.hardware
    is_own = machine == hardware.machine
    triple = hardware.triple if is_own else f"{machine}-linux-gnu"
    least = {"triple": triple, "level": cpus.HOST_LEVELS[machine][0], "gpu": None}
    setup = target.setup if is_own else Setup()
    target = dataclasses.replace(target, hardware=hardware.model_copy(update=least), setup=setup)
    program = relax.ExecBuilder()
    with program.function("main", 1):
        program.emit_ret(program.r(0))
    code = compile_objects([_describe(triple)], target)
    return library(code, target, Embedded.of(program.get().mod))


def _describe(triple: str) -> Any:
    program = Program(threaded=False)
    report = program.parameter("report", [_REPORT_BYTES // 8], "uint64")
    if triple.startswith("aarch64-linux"):
        for place, word in enumerate(AT_HWCAPS):
            report.store(place, tirx.call_extern("uint64", "getauxval", as_index(word)))
    elif "linux" in triple:
        file = program.let(tirx.call_extern("int32", "open", "/proc/cpuinfo", 0))
        start = tirx.address_of(report.load(0))
        program.add(
            tirx.Evaluate(tirx.call_extern("int64", "read", file, start, as_index(_REPORT_BYTES)))
        )
        program.add(tirx.Evaluate(tirx.call_extern("int32", "close", file)))
    return program.finish("describe")
