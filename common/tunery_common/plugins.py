"""The tuners and kernel templates that are installed, found by their entry points."""

from collections.abc import Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from tunery.errors import InputError, TuneryError, last_line, quoted

TUNERS, TEMPLATES = "tunery.tuners", "tunery.templates"


def installed(group: str) -> dict[str, EntryPoint]:
    """By name, and sorted. Nothing is imported."""
    points: dict[str, EntryPoint] = {}
    for point in sorted(entry_points(group=group), key=lambda point: (point.name, point.value)):
        if points.setdefault(point.name, point).value != point.value:
            raise TuneryError(
                "plugin_failed",
                f"Both {points[point.name].value} and {point.value} are installed as "
                f"{point.name!r} in {group}. Uninstall or rename one.",
            )
    return points


def load_class(point: EntryPoint, base: type) -> Any:
    try:
        found = point.load()
    except Exception as error:
        message = f"The plug-in {point.name!r} ({point.value}) does not load: {last_line(error)}"
        raise TuneryError("plugin_failed", message) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        message = f"The plug-in {point.name!r} ({point.value}) is no subclass of {base.__name__}."
        raise TuneryError("plugin_failed", message)
    return found


def check_tuner(name: str, known: Sequence[str] | None = None) -> None:
    """By default, `known` are those installed here."""
    known = list(installed(TUNERS)) if known is None else known
    if name not in known:
        message = f"There is no tuner {name!r}. Choose one of {quoted(known)}."
        raise InputError("unknown_tuner", message)
