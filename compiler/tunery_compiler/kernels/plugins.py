"""The templates that the operator has installed. A fault in one is reported under its name."""

import functools
import re
import traceback
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tunery.errors import TuneryError, invalid_fields, last_line
from tunery_common import plugins
from tunery_common.records import TEMPLATE_NAME, StoredKnobs
from tunery_compiler.kernels.template import Template
from tunery_compiler.target import Target
from tunery_compiler.workloads import Workload

_SETTINGS = TypeAdapter(list[StoredKnobs])


def plugin_templates(
    workload: Workload, target: Target, taken: tuple[str, ...]
) -> list[Template[Any]]:
    """`taken` are the names that they cannot have. They are offered only plain workloads."""
    found = []
    for kind in _installed(taken) if workload.is_plain else ():
        try:
            if kind.accepts(workload):
                found.append(kind(workload, target))
                _SETTINGS.validate_python(list(found[-1].space()))
        except ValidationError as error:
            cause = f"its knobs must be whole numbers with names ({invalid_fields(error)[:200]})"
            raise _failed(kind.name, cause) from error
        except Exception as error:
            traceback.print_exc()
            raise _failed(kind.name, last_line(error)) from error
    return found


@functools.cache
def _installed(taken: tuple[str, ...]) -> list[type[Template[Any]]]:
    kinds: list[type[Template[Any]]] = []
    for point in plugins.installed(plugins.TEMPLATES).values():
        kind = plugins.load_class(point, Template)
        name, version = getattr(kind, "name", ""), getattr(kind, "version", None)
        is_free = name not in (*taken, *(other.name for other in kinds))
        if not (is_free and re.fullmatch(TEMPLATE_NAME, str(name)) and type(version) is int):
            cause = "it needs a `name` of its own, without spaces, and a whole `version`"
            raise _failed(point.name, f"{cause}, but has {name!r} and {version!r}")
        kinds.append(kind)
    return kinds


def _failed(name: str, cause: str) -> TuneryError:
    return TuneryError("plugin_failed", f"The template {name!r} cannot be used: {cause}.")
