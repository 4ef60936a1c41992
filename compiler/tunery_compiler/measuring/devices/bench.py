"""Checks and times built candidates on a device."""

import functools
from dataclasses import replace
from typing import NamedTuple

from tunery.documents import TuningOptions
from tunery.errors import last_line
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.measuring import timing
from tunery_compiler.measuring.devices.connection import DeviceFault
from tunery_compiler.measuring.devices.session import DeviceSession
from tunery_compiler.measuring.trial_data import KERNEL, TrialData

_KEPT_KERNELS = 8  # With their tensors, and a board has little memory.


class BuiltKernel(NamedTuple):
    candidate: Candidate
    library: bytes


class DeviceBench:
    def __init__(self, session: DeviceSession) -> None:
        self._session = session
        self._data = functools.lru_cache(maxsize=32)(TrialData)
        self._timer = functools.lru_cache(maxsize=_KEPT_KERNELS)(self._checked)

    def check(self, built: BuiltKernel, options: TuningOptions) -> None:
        self._timer(built, options.enable_cpu_cache_flush)

    def seconds(self, built: BuiltKernel, options: TuningOptions) -> float:
        return timing.seconds(self._timer(built, options.enable_cpu_cache_flush), options)

    def beside(
        self, built: BuiltKernel, options: TuningOptions, rival: BuiltKernel, rival_s: float
    ) -> float:
        """On the scale of the rival, so that devices which differ a little still agree."""
        try:
            theirs = self._timer(rival, options.enable_cpu_cache_flush)
        except Exception as error:
            cause = getattr(error, "message", None) or last_line(error)
            raise DeviceFault(f"a kernel that is known to work failed there ({cause})") from error
        ours = self._timer(built, options.enable_cpu_cache_flush)
        return timing.ratio(ours, theirs, options) * rival_s

    def _checked(self, built: BuiltKernel, cold: bool) -> timing.Timer:
        session, candidate = self._session, built.candidate
        with session.working_here():
            data = self._data(candidate.template.workload)
            arrays = data.packed_for(candidate)
            data.spoil_outputs()
        module = session.load(built.library)
        tensors = replace(arrays, outputs=()).map(session.send)
        for _ in range(2):  # Scratch memory that is never cleared may be clean the first time.
            tensors = replace(tensors, outputs=tuple(map(session.send, arrays.outputs)))
            session.call(module[KERNEL], *tensors)
            data.check(map(session.fetch, tensors.outputs))
        return functools.partial(session.timer(module, KERNEL, cold), *tensors)
