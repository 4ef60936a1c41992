"""Durations, sizes and shapes as people write them. A reader of one raises ValueError."""

import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal

_SECONDS_PER = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_UNITS = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB")
_BYTES_PER = {"": 1, "b": 1} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}
_SEPARATOR = "[,xX*\u00d7]"
# Full-width forms, and the ellipsis that a keyboard makes of dots. NFKC would also read 2² as 22.
_PLAIN_SIGNS = {code + 0xFEE0: chr(code) for code in range(0x21, 0x7F)} | {0x2026: ".."}


def seconds(text: str) -> float:
    return _scaled(text, _SECONDS_PER, "is no duration. Write it as 90s, 5m or 1h")


def milliseconds(text: str) -> float:
    units = {"": 1, "ms": 1, "us": 0.001, "s": 1000}
    return _scaled(text, units, "is no latency. Write it as 30ms, 500us or 1.5s")


def ratio(text: str) -> float:
    return _scaled(text, {"": 1, "x": 1}, "is no ratio. Write it as 1.2 or 1.2x")


def share(text: str) -> float:
    bare = text.strip().removesuffix("%")
    try:
        return float(Decimal(bare) / (1 if bare == text.strip() else 100))
    except ArithmeticError:
        raise ValueError(f"{text!r} is no share. Write it as 0.05 or 5%") from None


def size(text: str) -> int:
    return int(_scaled(text, _BYTES_PER, "is no size. Write it as 1000000, 500MB or 2GiB"))


def number(text: str) -> float:
    return _scaled(text, {"": 1}, "is no number")


def count(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise ValueError(f"{text!r} is no whole number")
    return int(value)


def shape_sets(texts: Mapping[str, Sequence[str]]) -> list[dict[str, list[int | str]]]:
    """An input's first shape is in the first set, and so on. A sole shape is in all sets."""
    sets = max(map(len, texts.values()), default=1)
    if uneven := [name for name, given in texts.items() if len(given) not in (1, sets)]:
        raise ValueError(f"Give input {uneven[0]!r} one shape, or {sets} like the others")
    return [
        {name: _shape(given[n % len(given)]) for name, given in texts.items()} for n in range(sets)
    ]


def in_bytes(size: float) -> str:
    power = max(n for n in range(len(_UNITS)) if n == 0 or size >= 1024**n)
    return f"{size / 1024**power:.4g} {_UNITS[power]}"


def in_digits(number: float) -> str:
    """Three that count, or the whole number, and never an exponent."""
    decimals = 2 - math.floor(math.log10(number)) if number > 0 else 0
    return f"{number:,.{max(decimals, 0)}f}"


def _shape(text: str) -> list[int | str]:
    from tunery.documents import SizeRange  # The command's help has no time for pydantic.

    bare = text.translate(_PLAIN_SIGNS).strip().strip("[]() ").removesuffix(",")
    # Where spaces separate the sizes, "16.. 32" is two of them.
    dots = r"\s*\.{2,3}\s*" if re.search(_SEPARATOR, bare) else r"\s+\.{2,3}\s+|\.{3}"
    parts = re.split(rf"\s*{_SEPARATOR}\s*|\s+", re.sub(dots, "..", bare)) if bare else []
    sizes = [int(each) if each.isdecimal() and len(each) < 20 else each for each in parts]
    try:
        for each in sizes:
            SizeRange.of(each)
    except ValueError as error:
        raise ValueError(f"{text!r} is no shape: {error}") from None
    return sizes


def _scaled(text: str, units: Mapping[str, float], complaint: str) -> float:
    form = r"(\d{1,20}(?:\.\d+)?(?:e[+-]?\d{1,2})?) *([a-z]*)"
    match = re.fullmatch(form, text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} {complaint}")
    return float(match[1]) * units[match[2]]
