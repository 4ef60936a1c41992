"""Conditions for searches, which mean the same on SQLite and on PostgreSQL."""

import re
import unicodedata
from typing import Any

from sqlalchemy import JSON, ColumnElement, type_coerce
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement


def pattern_for(text: str) -> str:
    """A regular expression for `text` in any case. SQLite's LIKE knows only the case of ASCII."""

    def in_any_case(letter: str) -> str:
        return f"(?:{'|'.join(map(re.escape, sorted({letter, letter.lower(), letter.upper()})))})"

    # macOS spells a file name's accents apart from their letters.
    spellings = {unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)}
    return "|".join("".join(map(in_any_case, spelling)) for spelling in sorted(spellings))


def contains(column: ColumnElement[Any], text: str) -> ColumnElement[bool]:
    return column.regexp_match(pattern_for(text))


def field_of(document: ColumnElement[Any], name: str) -> ColumnElement[str]:
    return type_coerce(_Readable(document), JSON)[name].as_string()


class _Readable(FunctionElement[Any]):
    """PostgreSQL stores JSON that has a NUL in any string, but reads no field of it."""

    type = JSON()
    inherit_cache = True


@compiles(_Readable, "sqlite")
def _readable_in_sqlite(element: _Readable, compiler: SQLCompiler, **options: Any) -> str:
    return compiler.process(element.clauses, **options)


@compiles(_Readable, "postgresql")
def _readable_in_postgresql(element: _Readable, compiler: SQLCompiler, **options: Any) -> str:
    document = compiler.process(element.clauses, **options)
    return rf"CAST(replace(CAST({document} AS text), '\u0000', '\u0001') AS json)"
