"""Errors that know which field of a job's request is at fault, so a form can show them there."""

import contextlib
from collections.abc import Iterator

from tunery.errors import InputError


class FieldError(InputError):
    """`path` is a field of the request and then, if it has several parts, the one at fault."""

    def __init__(self, code: str, message: str, *path: str) -> None:
        super().__init__(code, message)
        self.path = path


@contextlib.contextmanager
def blaming(*path: str) -> Iterator[None]:
    """For a check that does not know where its value came from."""
    try:
        yield
    except InputError as error:
        raise FieldError(error.code, error.message, *path) from error
