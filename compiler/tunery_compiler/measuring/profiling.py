"""Times each kernel where it runs in a whole model, through the VM's instrument."""

import time
from collections import defaultdict
from typing import Any

_VM_BUILTIN = ("vm.builtin.", "runtime.")


class KernelClock:
    """Adds up seconds by kernel name. The VM calls it before and after each instruction."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._start = 0.0

    def __call__(self, _function: Any, name: str, is_before: bool, *_arguments: Any) -> None:
        now = time.perf_counter()
        if is_before:
            self._start = now
        elif not name.startswith(_VM_BUILTIN):
            self.seconds[str(name)] += now - self._start
