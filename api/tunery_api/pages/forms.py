"""A form as it was sent, with what is wrong in each of its fields."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from tunery.errors import InputError
from tunery_api.pages.wording import for_page

Value = TypeVar("Value")

WHOLE_FORM = ""  # In place of a field, for an error that belongs to none.


class Form:
    """Reading goes on after an error, so that the form comes back with all of them."""

    def __init__(self, values: Mapping[str, str] | None = None) -> None:
        self.values = dict(values or {})
        self.errors: dict[str, str] = {}

    def __contains__(self, field: str) -> bool:
        return field in self.values

    def text(self, field: str) -> str:
        return self.values.get(field, "").strip()

    def read(self, field: str, reader: Callable[[str], Value]) -> Value | None:
        """None if it is empty or wrong."""
        with self.checking(field):
            return reader(text) if (text := self.text(field)) else None
        return None

    @contextlib.contextmanager
    def checking(self, field: str) -> Iterator[None]:
        """A ValueError has a clause, as those of `quantities` do."""
        try:
            yield
        except InputError as error:
            self.refuse(field, error.message)
        except ValueError as error:
            self.refuse(field, f"{error}.")

    def refuse(self, field: str, message: str) -> None:
        """A field's first error stays, since later ones tend to follow from it."""
        self.errors.setdefault(field, for_page(message))

    def touches(self, *fields: str) -> bool:
        """Whether any has a value or an error, and so must not be folded away."""
        return any(self.text(field) or field in self.errors for field in fields)
