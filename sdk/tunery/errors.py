"""The errors that reach users. Each has a stable `code` and a message that names the cause."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # The command's help imports this module, and has no time for pydantic.
    from pydantic import BaseModel, ValidationError

Document = TypeVar("Document", bound="BaseModel")

GATE_FAILED = "gate_failed"


class TuneryError(Exception):
    """Something failed, and the caller's input is not known to be at fault."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class InputError(TuneryError):
    """The caller's input is at fault: the same request will fail again."""


class NotFoundError(InputError):
    """The request names something that does not exist."""


class ConflictError(InputError):
    """The request does not fit the state of what it names."""


class AccessError(InputError):
    """The token is missing or unknown, or its role does not allow the request."""


class ShapeRequiredError(InputError):
    """A job needs more of an input's shape. `cause` has no flag in it, so it suits a web page."""

    def __init__(self, cause: str, name: str, example: Sequence[int]) -> None:
        flag = f"--shape {name}={','.join(map(str, example))}"
        advice = (
            f'Give the sizes, as in {flag} ("shapes" in a job), or fix them with sample inputs.'
        )
        super().__init__("shape_required", f"{cause} {advice}")
        self.args = (cause, name, example)  # Pickle passes `args` back.


class DamagedError(TuneryError):
    """A stored file is missing or has changed."""


class UnavailableError(TuneryError):
    """A service that Tunery depends on cannot be reached."""


# The most specific first. The server reads it one way, and the client the other.
HTTP_STATUSES: dict[type[TuneryError], int] = {
    NotFoundError: 404,
    ConflictError: 409,
    InputError: 422,
    DamagedError: 410,
    UnavailableError: 503,
}


@contextlib.contextmanager
def writing_to(path: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError("unwritable_output", f"Cannot write {path}: {error.strerror}.") from error


@contextlib.contextmanager
def reading_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"Cannot read {error.filename}: {error.strerror}."
        raise InputError("unreadable_file", message) from error


def quoted(names: Iterable[str]) -> str:
    return ", ".join(repr(name) for name in names) or "none"


def some(names: Sequence[str], most: int = 5) -> str:
    return quoted(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def unsupported_operators(nodes: Mapping[str, Sequence[str]]) -> InputError:
    """`nodes` has the names of each operator's nodes."""
    listed = "; ".join(f"{name} ({some(nodes[name], most=100)})" for name in sorted(nodes))
    return InputError(
        "unsupported_operator",
        f"The model uses operators that Tunery cannot compile: {listed}. "
        "Export it with other operators, or cut these nodes out of the graph.",
    )


def gate_message(failures: Sequence[str]) -> str:
    return f"A release gate failed: {'; '.join(failures)}."


def last_line(error: BaseException | str) -> str:
    """The cause alone, where a library puts a backtrace before it."""
    lines = str(error).strip().splitlines()
    return lines[-1].strip()[:500] if lines else type(error).__name__


def invalid_fields(error: "ValidationError") -> str:
    problems = (
        (".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, "))
        for problem in error.errors()
    )
    return "; ".join(f"{field}: {cause}" if field else cause for field, cause in problems)


def validated(kind: type[Document], fields: Mapping[str, Any]) -> Document:
    from pydantic import ValidationError

    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InputError("invalid_request", invalid_fields(error)) from error
