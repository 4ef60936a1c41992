"""What the service refuses to go past. The setting of each is its name after `TUNERY_MAX_`."""

import math
import os
from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict

from tunery.errors import InputError
from tunery_common.quantities import in_bytes, seconds
from tunery_common.setting_values import positive

_GIB = 2**30


class Limits(BaseModel):
    model_config = ConfigDict(frozen=True)

    upload_bytes: int = 32 * _GIB
    unpacked_bytes: int = 64 * _GIB
    archive_members: int = 10_000
    graph_nodes: int = 500_000
    graph_nesting: int = 24
    tensor_bytes: int = 16 * _GIB
    budget_s: float = 86400
    loop_s: float = 20  # For a run's loops whose rounds are not known beforehand.
    queued_jobs: int = 1000
    requests_per_s: float = 1000
    compiler_memory_bytes: int | None = None  # None is most of the worker's memory.

    def describe(self, name: str) -> str:
        """The end of a refusal's sentence."""
        value = getattr(self, name)
        shown = in_bytes(value) if name.endswith("_bytes") else f"{value:,g}"
        return f"the limit of {shown}. The operator can raise {setting_of(name)}"

    def check(self, name: str, amount: float, what: str) -> None:
        if amount > getattr(self, name):
            raise InputError("limit_exceeded", f"{what}, past {self.describe(name)}.")

    def check_tensor(self, name: object, shape: Sequence[int], item_bytes: float) -> None:
        # Sizes are multiplied as floats, which takes no time however many there are.
        size = math.prod(map(float, shape)) * item_bytes if all(shape) else 0
        if size > self.tensor_bytes:
            what = f"Tensor {name!r} of shape {list(shape[:16])} takes {in_bytes(size)}"
            self.check("tensor_bytes", size, what)


def limits_without_a_service() -> Limits:
    """A program that uses the library has one limit, since a run cannot be told from a hang."""
    if not (text := os.environ.get(name := setting_of("loop_s"), "").strip()):
        return Limits()
    try:
        return Limits(loop_s=positive(seconds)(text))
    except ValueError as error:
        raise InputError("invalid_setting", f"{name}: {error}.") from None


def setting_of(limit: str) -> str:
    return f"TUNERY_MAX_{limit.upper()}"
