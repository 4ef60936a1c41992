"""Tunery's SDK: talk to a server with `Client`, and run what it built with `load`.

The names in `__all__` are the public surface. The modules behind them are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tunery.constants import VERSION as __version__
from tunery.errors import (
    AccessError,
    ConflictError,
    DamagedError,
    GateError,
    InputError,
    JobFailedError,
    NotFoundError,
    TuneryError,
    UnavailableError,
    WaitTimeoutError,
)

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.gates import Gates
    from tunery.runtime import CompiledModel, load
    from tunery.types import Job, JobRequest, TuningOptions

__all__ = [
    "AccessError",
    "Client",
    "CompiledModel",
    "ConflictError",
    "DamagedError",
    "GateError",
    "Gates",
    "InputError",
    "Job",
    "JobFailedError",
    "JobRequest",
    "NotFoundError",
    "TuneryError",
    "TuningOptions",
    "UnavailableError",
    "WaitTimeoutError",
    "__version__",
    "load",
]

# Each is imported on first use: `tunery-client` has no NumPy, and the command's help needs none.
_MODULES = {
    "Client": "client",
    "CompiledModel": "runtime",
    "Gates": "gates",
    "Job": "types",
    "JobRequest": "types",
    "TuningOptions": "types",
    "load": "runtime",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tunery' has no attribute {name!r}")
    try:
        return getattr(importlib.import_module(f"tunery.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name == "numpy":
            error.add_note(f"tunery.{name} needs the `run` extra of tunery-client.")
        raise


def __dir__() -> list[str]:
    return __all__
