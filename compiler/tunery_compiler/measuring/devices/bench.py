"""Checks and times built candidates on a device."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tunery.documents import TuningOptions
from tunery.errors import last_line
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring import timing
from tunery_compiler.measuring.devices.connection import DeviceFault
from tunery_compiler.measuring.devices.session import DeviceSession
from tunery_compiler.measuring.trial_data import KERNEL, trial_cases, trial_function
from tunery_compiler.tir.functions import with_sizes_in_a_tensor

_KEPT_KERNELS = 8  # With their tensors, and a board has little memory.


def device_function(candidate: Candidate) -> Any:
    """The timer that flushes a device's caches takes no arguments but tensors."""
    count = len(candidate.template.workload.symbols)
    return with_sizes_in_a_tensor(trial_function(candidate), count)


class BuiltKernel(NamedTuple):
    candidate: Candidate
    library: bytes


class _Timers(NamedTuple):
    typical: timing.Timer
    all_sizes: timing.Timer


class DeviceBench:
    def __init__(self, session: DeviceSession) -> None:
        self._session = session
        self._cases = functools.lru_cache(maxsize=32)(trial_cases)
        self._timers = functools.lru_cache(maxsize=_KEPT_KERNELS)(self._checked)

    def check(self, built: BuiltKernel, options: TuningOptions) -> None:
        self._timers(built, options.enable_cpu_cache_flush)

    def seconds(self, built: BuiltKernel, options: TuningOptions) -> float:
        return timing.seconds(self._timers(built, options.enable_cpu_cache_flush).typical, options)

    def beside(
        self, built: BuiltKernel, options: TuningOptions, rival: BuiltKernel, rival_s: float
    ) -> float:
        """On the scale of the rival, so that devices which differ a little still agree."""
        try:
            theirs = self._timers(rival, options.enable_cpu_cache_flush)
        except Exception as error:
            cause = getattr(error, "message", None) or last_line(error)
            raise DeviceFault(f"a kernel that is known to work failed there ({cause})") from error
        ours = self._timers(built, options.enable_cpu_cache_flush)
        return timing.ratio(ours.all_sizes, theirs.all_sizes, options) * rival_s

    def _checked(self, built: BuiltKernel, cold: bool) -> _Timers:
        session, candidate = self._session, built.candidate
        with session.working_here():
            cases = self._cases(candidate.template.workload)
            packed = cases[0].packed_for(candidate)
        module, constants = session.load(built.library), tuple(map(session.send, packed))
        timer, timers = session.timer(module, KERNEL, cold), []
        for data in cases:
            data.spoil_outputs()
            sizes = (
                [session.send(np.array(data.sample.sizes, np.int64))] if data.sample.sizes else []
            )
            tensors = replace(data.arrays, constants=(), outputs=()).map(session.send)
            for _ in range(2):  # Scratch memory that is never cleared may be clean the first time.
                outputs = tuple(map(session.send, data.arrays.outputs))
                arguments = (
                    *replace(tensors, constants=constants, outputs=outputs),
                    *sizes,
                )
                session.call(module[KERNEL], *arguments)
                data.check(map(session.fetch, outputs))
            timers.append(functools.partial(timer, *arguments))
        return _Timers(timers[0], timing.weighted(timers, [data.sample.weight for data in cases]))
