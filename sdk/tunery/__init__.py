"""Tunery's SDK: talk to a server with `Client`, and run what it built with `load`.

The names in `__all__` are the public surface. The modules behind them are not.
"""

from tunery.client import Client
from tunery.errors import InputError, TuneryError
from tunery.runtime import CompiledModel, load
from tunery.types import Job, JobRequest, TuningOptions
from tunery.versions import TUNERY_VERSION as __version__

__all__ = [
    "Client",
    "CompiledModel",
    "InputError",
    "Job",
    "JobRequest",
    "TuneryError",
    "TuningOptions",
    "__version__",
    "load",
]
