"""What a converter is given: a node's attributes, which the file has as text, and the graph."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from tunery_formats.mxnet.builder import Builder, Tensor
from tunery_formats.mxnet.params import DTYPES
from tunery_formats.mxnet.sizes import Size, typical_shape

_Value = TypeVar("_Value")
_Default = TypeVar("_Default")

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


class Unsupported(Exception):
    """A form that MXNet has and Tunery lacks. The message completes "an operator with ..."."""


class Call:
    """A missing attribute without a default is an error."""

    def __init__(
        self,
        attributes: Mapping[str, str],
        graph: Builder | None = None,
        unknown_size: Callable[[], Size] = int,
    ) -> None:
        self._attributes = {
            name: text.strip() for name, text in attributes.items() if text.strip() != "None"
        }
        self._nones = attributes.keys() - self._attributes.keys()
        self._graph = graph
        self.unknown_size = unknown_size

    @property
    def graph(self) -> Builder:
        assert self._graph is not None
        return self._graph

    def has(self, name: str) -> bool:
        return name in self._attributes

    def is_none(self, name: str) -> bool:
        """Whether it is given as None, which for a few attributes is not the default."""
        return name in self._nones

    def text(self, name: str, default: str | None = None) -> str:
        return self._read(name, str, default)

    def choice(self, name: str, *options: str, default: str | None = None) -> str:
        chosen = self.text(name, default)
        if chosen not in options:
            raise Unsupported(f"{name}={chosen}")
        return chosen

    def dtype(self, default: str | None = None, name: str = "dtype") -> str:
        return self.choice(name, *DTYPES, default=default)

    def flag(self, name: str, default: bool = False) -> bool:
        return self._read(name, lambda text: _FLAGS[text.lower()], default)

    def integer(self, name: str, default: int | None = None) -> int:
        return self._read(name, _integer, default)

    def optional_integer(self, name: str) -> int | None:
        return self.integer(name) if self.has(name) else None

    def number(self, name: str, default: float | None = None) -> float:
        return self._read(name, float, default)

    def integers(self, name: str, default: Sequence[int] | None = None) -> list[int]:
        """An empty tuple means the default."""
        given = self._read(name, lambda text: [_integer(item) for item in _items(text)], default)
        return list(given or default or [])

    def optional_integers(self, name: str) -> list[int | None]:
        return [None if item == "None" else _integer(item) for item in _items(self.text(name, ""))]

    def numbers(self, name: str, default: Sequence[float]) -> list[float]:
        return list(self._read(name, lambda text: [float(item) for item in _items(text)], default))

    def _read(
        self, name: str, parse: Callable[[str], _Value], default: _Default | None
    ) -> _Value | _Default:
        if name not in self._attributes:
            if default is None:
                raise ValueError(f"it lacks the attribute {name!r}")
            return default
        try:
            return parse(self._attributes[name])
        except (KeyError, ValueError):
            raise ValueError(f"its attribute {name!r} is {self._attributes[name]!r}") from None


def expect_shape(tensor: Tensor, role: str, *shape: Size) -> None:
    tensor.graph.doubts += tensor.shape != shape
    if typical_shape(tensor.shape) != typical_shape(shape):
        raise ValueError(f"the shape of its {role} would have to be {list(shape)}")


def expect_rank(tensor: Tensor, *ranks: int) -> None:
    if tensor.rank not in ranks:
        raise ValueError(f"it needs {' or '.join(map(str, ranks))} dimensions")


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.strip("()[]").split(",") if item.strip()]


def _integer(text: str) -> int:
    value = int(text.removesuffix("L"))  # As Python 2 wrote them.
    if abs(value) >= 2**63:
        raise ValueError(text)
    return value
