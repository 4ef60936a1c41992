"""The service's settings, from `TUNERY_*` variables. A bad one is refused by name."""

import difflib
import os
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

from tunery.errors import InputError
from tunery_common import quantities
from tunery_common.limits import Limits, setting_of
from tunery_common.redaction import redacted
from tunery_common.setting_values import WEB, base_url, choice, path, paths, positive, storage, url
from tunery_common.targets import TARGETS_VARIABLE, NamedTarget, read_targets

# Not under the home or TMPDIR: all of a machine's Tunerys must find the same one.
_LOCK_DIR = Path("/tmp/tunery-cores")
_LONGEST_LINK_S = 7 * 86400  # S3 refuses a signature that lasts longer.
_DATABASES = ("sqlite", "postgresql", "postgres", "postgresql+psycopg")
_BROKERS = ("sqla+sqlite", "redis", "rediss", "redis+socket", "amqp", "amqps")
_OF_THE_CLIENT = ("TUNERY_SERVER", "TUNERY_TOKEN")
_UNITS = {"_bytes": quantities.size, "_per_s": quantities.number, "_s": quantities.seconds}

_Path = Annotated[Path, PlainValidator(path)]
_OptionalPath = Annotated[Path | None, PlainValidator(path)]
_Endpoint = Annotated[str | None, PlainValidator(url(*WEB))]
_Seconds = Annotated[float, PlainValidator(positive(quantities.seconds))]


class _Variables(BaseSettings):
    """Each field is read from TUNERY_ and its name in capitals."""

    model_config = SettingsConfigDict(
        alias_generator=lambda name: f"TUNERY_{name.upper()}",
        case_sensitive=True,
        enable_decoding=False,  # No value is JSON.
        validate_default=False,
        frozen=True,
    )

    @classmethod
    def from_environment(cls) -> Self:
        try:
            return cls()
        except ValidationError as error:  # Its own text would quote a password.
            first = error.errors()[0]
            message = f"{first['loc'][0]}: {first['ctx']['error']}."
            raise InputError("invalid_setting", redacted(message)) from None

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, variables: dict[str, str]) -> dict[str, str]:
        return {name: text.strip() for name, text in variables.items() if text.strip()}


class _LimitVariables(_Variables, Limits):
    model_config = SettingsConfigDict(alias_generator=setting_of)

    @field_validator("*", mode="plain")
    @classmethod
    def _in_the_unit_of_its_name(cls, text: str, field: ValidationInfo) -> float:
        readers = (read for unit, read in _UNITS.items() if str(field.field_name).endswith(unit))
        return positive(next(readers, quantities.count))(text)


class _LibrarySettings(_Variables):
    """Those that the Python library reads too. A bad setting of the service must not stop it."""

    lock_dir: _Path = Field(default_factory=_LOCK_DIR.resolve)
    targets_file: _OptionalPath = Field(default=None, validation_alias=TARGETS_VARIABLE)


def _default_home() -> Path:
    return path(f"{os.environ.get('XDG_DATA_HOME') or '~/.local/share'}/tunery")


def _in_home(name: str, scheme: str = "", **options: Any) -> Any:
    return Field(default_factory=lambda fields: f"{scheme}{fields['home'] / name}", **options)


class Settings(_LibrarySettings):
    home: _Path = Field(default_factory=_default_home)
    database_url: Annotated[str, PlainValidator(url(*_DATABASES))] = _in_home(
        "tunery.db", "sqlite:///", repr=False
    )
    broker_url: Annotated[str, PlainValidator(url(*_BROKERS))] = _in_home(
        "broker.db", "sqla+sqlite:///", repr=False
    )
    storage_url: Annotated[str, PlainValidator(storage)] = _in_home("blobs")
    s3_endpoint: _Endpoint = None
    s3_public_endpoint: _Endpoint = None
    public_url: Annotated[str | None, PlainValidator(base_url)] = None
    url_lifetime_s: Annotated[
        float, PlainValidator(positive(quantities.seconds, _LONGEST_LINK_S))
    ] = 3600
    lease_s: _Seconds = 30
    attempts: Annotated[int, PlainValidator(positive(quantities.count))] = 3
    outage_s: _Seconds = 900
    build_timeout_s: _Seconds = 1800
    retention_s: Annotated[float | None, PlainValidator(positive(quantities.seconds))] = None
    gc_grace_s: _Seconds = 20 * 3600  # With hourly collections, a deleted file goes within a day.
    log_format: Annotated[str | None, PlainValidator(choice("json", "text"))] = None
    log_level: Annotated[str, PlainValidator(choice("debug", "info", "warning", "error"))] = "info"
    # For the confined compiler, beside what it finds itself.
    readable_paths: Annotated[tuple[Path, ...], PlainValidator(paths)] = ()
    webhooks: _OptionalPath = None  # Only the API reads that file.

    @classmethod
    def from_environment(cls) -> Self:
        settings = super().from_environment()
        _ = settings.limits, settings.targets  # A bad one is refused at the start.
        return settings

    @cached_property
    def limits(self) -> Limits:
        return Limits(**dict(_LimitVariables.from_environment()))

    @cached_property
    def targets(self) -> dict[str, NamedTarget]:
        return read_targets(self.targets_file)

    @property
    def scratch(self) -> Path:
        """For uploads and builds in progress. The system's temporary folder may be in memory."""
        return self.home / "scratch"


def lock_dir() -> Path:
    return _LibrarySettings.from_environment().lock_dir


def targets_file() -> Path | None:
    return _LibrarySettings.from_environment().targets_file


def misspelt_settings() -> dict[str, str]:
    """Each with the one that it may mean. No error: Kubernetes sets such variables of its own."""
    fields = [*Settings.model_fields.values(), *_LimitVariables.model_fields.values()]
    known = [*(str(field.validation_alias) for field in fields), *_OF_THE_CLIENT]
    unknown = (name for name in os.environ if name.startswith("TUNERY_") and name not in known)
    nearest = {name: difflib.get_close_matches(name, known, 1, 0.84) for name in unknown}
    return {name: found[0] for name, found in nearest.items() if found}
