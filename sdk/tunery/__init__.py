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
    from tunery.client.client import Client
    from tunery.client.gates import Gates
    from tunery.documents import Job, JobRequest, TuningOptions
    from tunery.runtime.model import CompiledModel, load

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
    "Client": "client.client",
    "CompiledModel": "runtime.model",
    "Gates": "client.gates",
    "Job": "documents",
    "JobRequest": "documents",
    "TuningOptions": "documents",
    "load": "runtime.model",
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
