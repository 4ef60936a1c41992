"""The operator's targets: the presets, and the entries of the file that TUNERY_TARGETS names."""

import difflib
import os
import re
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from tunery.constants import CUDA, HOST, MOST_THREADS
from tunery.documents import Gpu, GpuApi
from tunery.errors import InputError, invalid_fields, quoted
from tunery_common.cpus import LEVEL_OF_CPU, LEVELS, extensions_at, extensions_of
from tunery_common.hardware import Hardware
from tunery_common.keys import json_digest
from tunery_common.presets import PRESETS
from tunery_common.rpc.wire import KEY, Address
from tunery_common.toml_files import invalid_file, read_tables

TARGETS_VARIABLE = "TUNERY_TARGETS"
_TRIPLES = {"linux": "{}-linux-gnu", "android": "{}-linux-android", "macos": "{}-apple-macos"}
_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"


class Devices(BaseModel, frozen=True):
    """Those that register with a tracker under one key."""

    tracker: Address
    key: str
    patience_s: float

    def __str__(self) -> str:
        return f"key {self.key!r} at the tracker {self.tracker}"


class Setup(BaseModel, frozen=True):
    """What builds for a target, and where its code runs. No client supplies or sees it."""

    linker: tuple[str, ...] = ()
    nvcc: str | None = None
    devices: Devices | None = None
    runtime: Path | None = None


class NamedTarget(BaseModel, frozen=True):
    hardware: Hardware
    setup: Setup = Setup()

    @property
    def has_device(self) -> bool:
        return self.hardware.is_local or self.setup.devices is not None

    def narrowed_to(self, wanted: Hardware) -> Self | None:
        """None unless `wanted` is its hardware, with all or some of its extensions."""
        shared = tuple(name for name in self.hardware.extensions if name in wanted.extensions)
        is_same = self.hardware.model_copy(update={"extensions": shared}) == wanted
        return self.model_copy(update={"hardware": wanted}) if is_same else None


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    cpu: str
    extensions: list[str] | None = None
    system: Literal["linux", "android", "macos"] = "linux"
    model: str | None = Field(default=None, pattern=r"^[^\x00-\x1f]{1,200}$")
    cores: int = Field(default=1, ge=1, le=MOST_THREADS)
    l2_kib: int = Field(default=512, ge=16, le=2**20)
    gpu: GpuApi | None = None
    arch: str | None = Field(default=None, pattern=r"^sm_[1-9][0-9]{1,2}$")
    linker: list[str] = []
    nvcc: str | None = None
    runtime: str | None = Field(default=None, pattern=r"^[^\x00]+$")
    tracker: str | None = None
    key: str | None = Field(default=None, pattern=f"^{KEY}$")
    patience_s: float = Field(default=15, ge=1, le=3600)

    @field_validator("cpu")
    @classmethod
    def _is_known(cls, cpu: str) -> str:
        if cpu not in LEVEL_OF_CPU:
            raise ValueError(f"there is no CPU {cpu!r}. {_choices(cpu, LEVEL_OF_CPU)}")
        return cpu

    @field_validator("linker", mode="before")
    @classmethod
    def _as_command(cls, linker: Any) -> Any:
        return [linker] if isinstance(linker, str) else linker

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        rules = {
            'a "cuda" GPU needs an arch, such as "sm_80"': self.gpu == "cuda" and not self.arch,
            'arch and nvcc need gpu = "cuda"': self.gpu != "cuda" and (self.arch or self.nvcc),
            'a "metal" GPU needs system = "macos"': self.gpu == "metal" and self.system != "macos",
            "a GPU target has one core, which launches the kernels": self.gpu and self.cores > 1,
            "a key needs a tracker": self.key and self.tracker is None,
        }
        if broken := [rule for rule, is_broken in rules.items() if is_broken]:
            raise ValueError("; ".join(broken))
        possible = extensions_at(LEVEL_OF_CPU[self.cpu])
        if wrong := [name for name in self.extensions or () if name not in possible]:
            choices = f"Its extensions can be {quoted(possible)}" if possible else "It has none"
            raise ValueError(f"{quoted(wrong)} is no extension of {self.cpu!r}. {choices}")
        return self

    def named(self, name: str, folder: Path) -> NamedTarget:
        """Its paths start from `folder`."""
        level = LEVEL_OF_CPU[self.cpu]
        gpu = self.gpu and Gpu(
            api=self.gpu, model=self.model or self.arch or self.gpu, arch=self.arch
        )
        extensions = extensions_of(self.cpu) if self.extensions is None else self.extensions
        hardware = Hardware(
            cpu=self.cpu if gpu else self.model or self.cpu,
            triple=_TRIPLES[self.system].format(LEVELS[level].machine),
            level=level,
            features=LEVELS[level].features,
            extensions=() if gpu else extensions_at(level, among=extensions),
            l2_bytes=1024 * self.l2_kib,
            cores=self.cores,
            gpu=gpu,
            label=name,
            setup_digest=json_digest([self.linker, self.nvcc, self.tracker is not None]),
        )
        devices = None
        if self.tracker is not None:
            tracker = Address.parse(self.tracker)
            devices = Devices(tracker=tracker, key=self.key or name, patience_s=self.patience_s)
        runtime = folder / os.path.expanduser(self.runtime) if self.runtime else None  # noqa: PTH111
        setup = Setup(linker=tuple(self.linker), nvcc=self.nvcc, devices=devices, runtime=runtime)
        return NamedTarget(hardware=hardware, setup=setup)


def read_targets(path: Path | None) -> dict[str, NamedTarget]:
    """The presets, with the file's entries among them or in their place."""
    entries: dict[str, Any] = {name: {} for name in PRESETS}
    entries |= read_tables(TARGETS_VARIABLE, path, "targets") if path else {}
    targets = {}
    for name, fields in entries.items():
        try:
            entry = _Entry.model_validate(_with_preset(name, fields))
            targets[name] = entry.named(name, path.parent if path else Path())
        except ValueError as error:
            cause = invalid_fields(error) if isinstance(error, ValidationError) else error
            raise _invalid(path, f"target {name!r}: {cause}") from error
    return targets


def check_tools(targets: Mapping[str, NamedTarget], path: Path | None) -> None:
    """For a machine that builds. An API alone needs none of them."""
    for name, target in targets.items():
        for tool in (*target.setup.linker[:1], target.setup.nvcc):
            if tool is not None and not shutil.which(tool):
                raise _invalid(path, f"target {name!r}: {tool!r} is no program on this machine")


def unknown_target(name: str, names: Iterable[str]) -> InputError:
    problem = "No worker has an NVIDIA GPU" if name == CUDA else f"There is no target {name!r}"
    return InputError("unknown_target", f"{problem}. Choose one of {quoted(names)}.")


def _with_preset(name: str, fields: Any) -> dict[str, Any]:
    if not isinstance(fields, dict):
        raise ValueError("it must be a table, [targets.NAME]")
    if name in (HOST, CUDA):
        raise ValueError("that name stands for the workers' own hardware")
    if not re.fullmatch(_NAME, name):
        raise ValueError("a name is up to 64 letters, digits, dots, dashes and underscores")
    own = dict(fields)
    preset = str(own.pop("preset", name))
    if "preset" in fields and preset not in PRESETS:
        raise ValueError(f"there is no preset {preset!r}. {_choices(preset, PRESETS)}")
    inherited = dict(PRESETS.get(preset, {}))
    if own.keys() & {"cpu", "gpu", "arch"}:  # Other hardware must not pass for the preset's.
        inherited.pop("model", None)
        inherited.pop("extensions", None)
    return inherited | own


def _choices(wrong: str, names: Iterable[str]) -> str:
    if near := difflib.get_close_matches(wrong.lower(), list(names)):
        return f"The nearest are {quoted(near)}"
    return f"There are {quoted(names)}"


def _invalid(path: Path | None, problem: str) -> InputError:
    return invalid_file(TARGETS_VARIABLE, path, problem)
