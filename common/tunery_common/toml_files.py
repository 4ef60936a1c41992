"""Reads an operator's TOML file of named entries."""

import tomllib
from pathlib import Path
from typing import Any

from tunery.errors import InputError, quoted
from tunery_common.text_files import open_text


def read_tables(variable: str, path: Path, table: str) -> dict[str, Any]:
    """Those of [table.NAME], by name. `variable` is the setting that names the file."""
    try:
        with open_text(path) as file:
            document = tomllib.loads(file.read())
    except OSError as error:
        raise invalid_file(variable, path, f"it cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise invalid_file(variable, path, "it is not UTF-8 text") from error
    except tomllib.TOMLDecodeError as error:
        raise invalid_file(variable, path, f"it is not TOML: {error}") from error
    entries = document.pop(table, {})
    if document or not isinstance(entries, dict):
        problem = (
            f"it may hold only [{table}.NAME] tables, which {quoted(document or [table])} is not"
        )
        raise invalid_file(variable, path, problem)
    return entries


def invalid_file(variable: str, path: Path | None, problem: str) -> InputError:
    return InputError("invalid_setting", f"{variable} ({path}): {problem}.")
