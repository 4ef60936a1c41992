"""Puts the runtime into a wheel. Zig, which pip fetches for the build, compiles it."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_SDK = Path(__file__).resolve().parent


class RuntimeHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        library = runpy.run_path(str(_SDK / "tunery/native/library.py"))
        folder = library["built_folder"]()
        if version != "editable":
            build_data["force_include"][str(folder)] = str(folder.relative_to(_SDK))
