"""The number types in which a workload's tensors lie in memory."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel, model_serializer, model_validator

BYTE = "uint8"  # The type in which kernels read quantised tensors, whatever the file's is.


class DTypes(BaseModel, frozen=True, extra="forbid"):
    """One for each role in a signature. Where all are the same, records hold just its name."""

    inputs: str = "float32"
    constants: str = "float32"
    operands: str = "float32"
    outputs: str = "float32"

    @classmethod
    def all(cls, dtype: str) -> Self:
        return cls.model_validate(dtype)

    @classmethod
    def of_copy(cls, dtype: str) -> Self:
        return cls(inputs=dtype, outputs=dtype)

    @model_validator(mode="before")
    @classmethod
    def _from_one_name(cls, given: Any) -> Any:
        return dict.fromkeys(cls.model_fields, given) if isinstance(given, str) else given

    @model_serializer(mode="wrap")
    def _as_one_name(self, by_role: Callable[[Self], Any]) -> Any:
        return self.inputs if self == self.all(self.inputs) else by_role(self)
