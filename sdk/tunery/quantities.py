"""Durations, sizes and counts as people write them. Each reader raises ValueError."""

import re

_SECONDS_PER = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES_PER = {"": 1, "b": 1} | {
    f"{prefix}{ending}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for ending, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def seconds(text: str) -> float:
    return _scaled(text, _SECONDS_PER, "is no duration. Write it as 90s, 5m or 1h")


def size(text: str) -> int:
    return int(_scaled(text, _BYTES_PER, "is no size. Write it as 1000000, 500MB or 2GiB"))


def number(text: str) -> float:
    return _scaled(text, {"": 1}, "is no number")


def count(text: str) -> int:
    if not (value := number(text)).is_integer():
        raise ValueError(f"{text!r} is no whole number")
    return int(value)


def _scaled(text: str, units: dict[str, int], complaint: str) -> float:
    form = r"(\d{1,20}(?:\.\d+)?(?:e[+-]?\d{1,2})?) *([a-z]*)"
    match = re.fullmatch(form, text.strip().lower())
    if not match or match[2] not in units:
        raise ValueError(f"{text!r} {complaint}")
    return float(match[1]) * units[match[2]]
