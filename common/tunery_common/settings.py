"""The service's settings, from `TUNERY_*` variables. A bad one is refused by name."""

import difflib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

from tunery.errors import InputError, quoted
from tunery_common import quantities
from tunery_common.limits import Limits, setting_of
from tunery_common.redaction import redacted
from tunery_common.targets import NamedTarget, read_targets

# Not under the home or TMPDIR: all of a machine's Tunerys must find the same one.
_LOCK_DIR = Path("/tmp/tunery-cores")
_LONGEST_LINK_S = 7 * 86400  # S3 refuses a signature that lasts longer.
_DATABASES = ("sqlite", "postgresql", "postgres", "postgresql+psycopg")
_BROKERS = ("sqla+sqlite", "redis", "rediss", "redis+socket", "amqp", "amqps")
_WEB = ("http", "https")


def lock_dir() -> Path:
    return _read("LOCK_DIR", _path) or _LOCK_DIR.resolve()


def targets_file() -> Path | None:
    return _read("TARGETS", _path)


@dataclass(frozen=True)
class Settings:
    home: Path
    database_url: str = field(repr=False)
    broker_url: str = field(repr=False)
    storage_url: str
    s3_endpoint: str | None = None
    s3_public_endpoint: str | None = None
    url_lifetime_s: float = 3600
    lease_s: float = 30
    attempts: int = 3
    outage_s: float = 900
    build_timeout_s: float = 1800
    retention_s: float | None = None
    gc_grace_s: float = 20 * 3600  # With hourly collections, a deleted file goes within a day.
    log_format: str | None = None
    log_level: str = "info"
    limits: Limits = field(default_factory=Limits)
    lock_dir: Path = _LOCK_DIR
    readable_paths: tuple[Path, ...] = ()  # For the confined compiler, beside what it finds itself.
    webhooks: Path | None = None  # Only the API reads that file.
    targets_file: Path | None = None
    targets: Mapping[str, NamedTarget] = field(default_factory=dict)

    @classmethod
    def from_environment(cls) -> Self:
        data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        home = _read("HOME", _path) or _path(f"{data_home}/tunery")
        embedded: dict[str, Any] = {
            "database_url": f"sqlite:///{home / 'tunery.db'}",
            "broker_url": f"sqla+sqlite:///{home / 'broker.db'}",
            "storage_url": str(home / "blobs"),
        }
        limits = {name: _read(f"MAX_{name}", _amount(name)) for name in Limits.model_fields}
        given = {name: _read(name, reader) for name, reader in _READERS.items()}
        return cls(
            home=home,
            limits=Limits(**_those_set(limits)),
            lock_dir=lock_dir(),
            targets_file=targets_file(),
            targets=read_targets(targets_file()),
            **embedded | _those_set(given),
        )

    @property
    def scratch(self) -> Path:
        """For uploads and builds in progress. The system's temporary folder may be in memory."""
        return self.home / "scratch"


def misspelt_settings() -> dict[str, str]:
    """Each with the one that it may mean. No error: Kubernetes sets such variables of its own."""
    names = [each.name for each in fields(Settings)] + ["server", "token"]
    known = [f"TUNERY_{name.upper()}" for name in names] + [*map(setting_of, Limits.model_fields)]
    unknown = (name for name in os.environ if name.startswith("TUNERY_") and name not in known)
    nearest = {name: difflib.get_close_matches(name, known, 1, 0.84) for name in unknown}
    return {name: found[0] for name, found in nearest.items() if found}


def _read(name: str, reader: Callable[[str], Any]) -> Any:
    variable = f"TUNERY_{name.upper()}"
    text = os.environ.get(variable, "").strip()
    try:
        return reader(text) if text else None
    except ValueError as error:
        raise InputError("invalid_setting", redacted(f"{variable}: {error}.")) from None


def _those_set(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _amount(name: str, most: float = float("inf")) -> Callable[[str], float]:
    readers = {"_bytes": quantities.size, "_per_s": quantities.number, "_s": quantities.seconds}
    reader = next((r for ending, r in readers.items() if name.endswith(ending)), quantities.count)

    def read(text: str) -> float:
        if not 0 < (amount := reader(text)) <= most:
            raise ValueError(f"it must be {f'at most {most:g}' if amount else 'above 0'}")
        return amount

    return read


def _choice(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"{text!r} is none of {quoted(choices)}")
        return text.lower()

    return read


def _url(*schemes: str) -> Callable[[str], str]:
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
            is_sound = parts.port != 0 and (parts.hostname or scheme not in _WEB)
        except ValueError:
            is_sound = False
        if not is_sound:
            raise ValueError("its host or port is not valid. Percent-encode a password's signs")
        return text

    return read


def _storage(text: str) -> str:
    if "://" in text and not re.fullmatch(r"s3://[A-Za-z0-9][\w.-]{2,254}(/.*)?", text):
        raise ValueError("it must be s3://bucket/prefix or a folder's path")
    return text


_READERS: dict[str, Callable[[str], Any]] = {
    "database_url": _url(*_DATABASES),
    "broker_url": _url(*_BROKERS),
    "storage_url": _storage,
    "webhooks": _path,
    "readable_paths": lambda text: tuple(map(_path, filter(None, text.split(":")))),
    "s3_endpoint": _url(*_WEB),
    "s3_public_endpoint": _url(*_WEB),
    "url_lifetime_s": _amount("url_lifetime_s", _LONGEST_LINK_S),
    "log_format": _choice("json", "text"),
    "log_level": _choice("debug", "info", "warning", "error"),
} | {
    name: _amount(name)
    for name in ("lease_s", "attempts", "outage_s", "build_timeout_s", "retention_s", "gc_grace_s")
}
