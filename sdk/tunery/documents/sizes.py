"""The sizes that a request asks for: 3, "?" or "16..2048"."""

import re
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import Field, PlainValidator

_LIMIT = 2**31
_OPEN = r"\?|([0-9]{0,10})\.\.([0-9]{0,10})"


@dataclass(frozen=True)
class SizeRange:
    """Both ends belong to it."""

    min: int = 0
    max: int | None = None

    @classmethod
    def of(cls, size: object) -> Self:
        """A request's size. It raises ValueError for anything else."""
        low: int
        high: int | None
        if type(size) is int:
            low = high = size
        elif size is None:
            return cls()
        elif isinstance(size, str) and (match := re.fullmatch(_OPEN, size)):
            low, high = int(match[1] or 0), int(match[2]) if match[2] else None
        else:
            raise ValueError(
                f"{size!r} is no size. Give a whole number, ? or a range, as in 16..512"
            )
        if high is not None and high < 1:
            raise ValueError(f"{size!r} is no size. Give one above 0, or ? to leave it open")
        if max(low, high or 0) >= _LIMIT:
            raise ValueError(f"{size!r} is too large. A size is at most {_LIMIT - 1}")
        if high is not None and high < low:
            raise ValueError(f"the range {size} is empty. Give its lower end first")
        return cls(low, high)

    @property
    def is_fixed(self) -> bool:
        return self.min == self.max

    def __contains__(self, size: int) -> bool:
        return self.clamp(size) == size

    def clamp(self, size: int) -> int:
        return max(self.min, size if self.max is None else min(size, self.max))

    def __str__(self) -> str:
        if self.is_fixed:
            return str(self.min)
        return f"{self.min or ''}..{self.max or ''}" if self.min or self.max else "?"


def _checked(size: object) -> object:
    SizeRange.of(size)
    return size


_Number = Annotated[int, Field(ge=1, lt=_LIMIT)]
_Text = Annotated[str, Field(pattern=f"^({_OPEN})$")]
_Size = Annotated[
    int | str | None, PlainValidator(_checked, json_schema_input_type=_Number | _Text | None)
]
Shapes = dict[str, list[_Size]]
