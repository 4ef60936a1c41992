"""Tunery's SDK: talk to a server with `Client`, and run what it built with `load`.

The names in `__all__` are the public surface. The modules behind them are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tunery.constants import VERSION

__version__ = VERSION

# Each is imported on first use: `tunery-client` has no NumPy, and the command's help needs none.
_EXPORTS = {
    "client.client": ["Client"],
    "client.gates": ["Gates"],
    "client.job_errors": ["GateError", "JobFailedError", "WaitTimeoutError"],
    "documents": ["Job", "JobRequest", "TuningOptions"],
    "documents.releases": ["Release"],
    "errors": [
        "AccessError",
        "ConflictError",
        "DamagedError",
        "InputError",
        "NotFoundError",
        "TuneryError",
        "UnavailableError",
    ],
    "runtime.model": ["CompiledModel", "load"],
    "runtime.session": ["InferenceSession"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

if TYPE_CHECKING:  # Type checkers and editors read only imports.
    from tunery.client.client import Client as Client
    from tunery.client.gates import Gates as Gates
    from tunery.client.job_errors import GateError as GateError
    from tunery.client.job_errors import JobFailedError as JobFailedError
    from tunery.client.job_errors import WaitTimeoutError as WaitTimeoutError
    from tunery.documents import Job as Job
    from tunery.documents import JobRequest as JobRequest
    from tunery.documents import TuningOptions as TuningOptions
    from tunery.documents.releases import Release as Release
    from tunery.errors import AccessError as AccessError
    from tunery.errors import ConflictError as ConflictError
    from tunery.errors import DamagedError as DamagedError
    from tunery.errors import InputError as InputError
    from tunery.errors import NotFoundError as NotFoundError
    from tunery.errors import TuneryError as TuneryError
    from tunery.errors import UnavailableError as UnavailableError
    from tunery.runtime.model import CompiledModel as CompiledModel
    from tunery.runtime.model import load as load
    from tunery.runtime.session import InferenceSession as InferenceSession
else:
    __all__ = sorted([*_MODULE_OF, "__version__"])

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'tunery' has no attribute {name!r}")
        try:
            return getattr(importlib.import_module(f"tunery.{_MODULE_OF[name]}"), name)
        except ModuleNotFoundError as error:
            if error.name == "numpy":
                error.add_note(f"tunery.{name} needs the `run` extra of tunery-client.")
            raise

    def __dir__() -> list[str]:
        return __all__
