"""Reads the text of one setting. A reader raises ValueError, with the cause as a clause."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from tunery.errors import quoted

WEB = ("http", "https")


def path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def paths(text: str) -> tuple[Path, ...]:
    return tuple(map(path, filter(None, text.split(":"))))


def positive(reader: Callable[[str], float], most: float = math.inf) -> Callable[[str], float]:
    def read(text: str) -> float:
        if not 0 < (amount := reader(text)) <= most:
            raise ValueError(f"it must be {f'at most {most:g}' if amount else 'above 0'}")
        return amount

    return read


def choice(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is none of {quoted(choices)}")
        return text.lower()

    return read


def url(*schemes: str) -> Callable[[str], str]:
    """Its errors never quote the URL, in which a password may stand anywhere."""

    def read(text: str) -> str:
        scheme, _, rest = text.partition("://")
        if scheme not in schemes:
            raise ValueError(f"it must start with {' or '.join(f'{s}://' for s in schemes)}")
        if scheme.endswith("sqlite"):
            if not re.fullmatch(r"/(?!:memory:).+", rest):
                raise ValueError(f"it must name a file, as in {scheme}:////data/file.db")
            return text
        try:
            parts = urlsplit(text)
            is_sound = parts.port != 0 and (parts.hostname or scheme not in WEB)
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError("its host or port is not valid. Percent-encode the password")
        return text

    return read


def base_url(text: str) -> str:
    """One that paths are added to. It ends in no slash."""
    if not re.fullmatch(r"\w+://[\w.:\[\]-]+(/[\w~-][\w.~-]*)*/?", url(*WEB)(text), re.ASCII):
        raise ValueError(
            "it must have only a host and a plain path, as in https://ml.example/tunery"
        )
    return text.rstrip("/")


def storage(text: str) -> str:
    if "://" in text and not re.fullmatch(r"s3://[A-Za-z0-9][\w.-]{2,254}(/.*)?", text):
        raise ValueError("it must be s3://bucket/prefix or a folder's path")
    return text
