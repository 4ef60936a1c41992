"""Records as JSON Lines. A file is data from anywhere, so every line is checked."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pydantic_core
from pydantic import BaseModel, Field, ValidationError

from tunery.constants import MOST_THREADS
from tunery.errors import InputError, invalid_fields
from tunery_common.records import FORMAT, PLAN, Entry, Record, is_plan, workload_key
from tunery_common.text_files import open_text

MEDIA_TYPE = "application/jsonl"

_LONGEST_LINE = 2**20
_MOST_PROBLEMS_LISTED = 5
_RELAY_ERA = "They choose among schedules that TVM has removed, so they say nothing about Tunery's"
_FOREIGN_LOGS = {
    "an AutoTVM log": f"{_RELAY_ERA} kernels",
    "an Ansor (auto-scheduler) log": f"{_RELAY_ERA} kernels",
    "a MetaSchedule database": "They schedule other functions than Tunery's kernels",
}


class _Target(BaseModel, strict=True):
    cpu: str = Field(pattern=r"^[^\x00-\x1f]{1,200}$")
    threads: int = Field(ge=1, le=MOST_THREADS)


class _Workload(BaseModel, strict=True):
    operator: str = Field(pattern=r"^\w{1,64}$")


class _Subject(BaseModel):
    """The parts of an entry that stores rely on."""

    workload: _Workload
    target: _Target


def as_line(entry: Entry) -> str:
    return f"{entry.model_dump_json()}\n"


def as_text(entries: Iterable[Entry]) -> str:
    return "".join(map(as_line, entries))


def read_entries(path: Path, name: str | None = None) -> Iterator[Entry]:
    """Yields the sound lines, and then raises if others were not. `name` is for messages."""
    name, listed, count = repr(name or str(path)), list[str](), 0
    for number, line in _lines(path, name):
        try:
            yield _entry(line, name)
        except ValueError as error:
            count += 1
            if count <= _MOST_PROBLEMS_LISTED:
                cause = invalid_fields(error) if isinstance(error, ValidationError) else str(error)
                listed.append(f"line {number}: {cause[:300]}")
    if count:
        more = f" And {count - len(listed)} more lines." if count > len(listed) else ""
        raise InputError("invalid_records", f"In {name}, {'. '.join(listed)}.{more}")


def check_entries(path: Path, name: str | None = None) -> int:
    """Refuse a file that has any bad line. Returns how many records it holds."""
    return sum(isinstance(entry, Record) for entry in read_entries(path, name))


def _lines(path: Path, name: str) -> Iterator[tuple[int, str]]:
    try:
        with open_text(path, errors="surrogateescape") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    message = f"In {name}, line {number} is far too long for a record."
                    raise InputError("invalid_records", message)
                # Files that were joined have byte order marks in their middle too.
                if text := line.lstrip("\ufeff").strip():
                    yield number, text
    except UnicodeError as error:
        raise InputError("invalid_records", f"{name} is not text: {error}.") from error
    except OSError as error:
        raise InputError("unreadable_file", f"Cannot read {name}: {error.strerror}.") from error


def _entry(line: str, name: str) -> Entry:
    try:
        fields = pydantic_core.from_json(line.encode())
    except UnicodeError as error:
        raise ValueError("it is not UTF-8 text") from error
    except ValueError as error:
        cause = str(error).replace(" line 1 ", " ")
        raise ValueError(f"it is not JSON ({cause}), of which each line must be whole") from error
    if kind := _foreign_kind(fields):
        raise InputError(
            "foreign_records",
            f"{name} is {kind}, whose records cannot be used. {_FOREIGN_LOGS[kind]}. "
            "Compile the model instead: tuning it takes minutes.",
        )
    if not isinstance(fields, dict) or "format" not in fields:
        raise ValueError('it is no Tunery record, which is an object with a "format"')
    if fields["format"] != FORMAT:
        raise ValueError(f"its format is {fields['format']!r}, and this Tunery reads {FORMAT}")
    is_record = not fields.keys() <= Entry.model_fields.keys()
    entry = (Record if is_record else Entry).model_validate(fields)
    _check_subject(entry)
    return entry


def _foreign_kind(fields: Any) -> str | None:
    autotvm, ansor, metaschedule = _FOREIGN_LOGS
    match fields:
        case {"input": list(), "result": list()} | {"i": [str(), *_], "r": list()}:
            return autotvm
        case {"i": list(), "r": list()}:
            return ansor
        case [int(), [list(), *_]] | [str(), str()]:
            return metaschedule
    return None


def _check_subject(entry: Entry) -> None:
    workload = {"operator": PLAN} if is_plan(entry.key) else entry.workload
    _Subject.model_validate({"workload": workload, "target": entry.target})
    if isinstance(entry, Record) and (entry.template == PLAN) != is_plan(entry.key):
        raise ValueError("its key and its template disagree on whether it is a plan")
    _check_numbers([entry.workload, entry.target])
    if is_plan(entry.key):  # Its key stands for a graph, which the line does not hold.
        fits = re.fullmatch(f"{PLAN}-[0-9a-f]{{64}}", entry.key) is not None
    else:
        fits = entry.key == workload_key(entry.workload, entry.target, entry.versions)
    if not fits:
        raise ValueError("its key does not follow from its workload, target and versions")


def _check_numbers(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_numbers(item)
    elif isinstance(value, int | float) and not abs(value) < 1e39:
        raise ValueError("it holds a number that is no size and no float32")
