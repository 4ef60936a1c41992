"""The service's settings, from `TUNERY_*` variables."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from tunery.errors import InputError
from tunery.targets import NamedTarget, read_targets

# Not under the home or TMPDIR: all of a machine's Tunerys must find the same one.
_LOCK_DIR = Path("/tmp/tunery-cores")


def lock_dir() -> Path:
    return Path(_text("LOCK_DIR") or _LOCK_DIR).expanduser().resolve()


def targets_file() -> Path | None:
    return Path(text).expanduser().resolve() if (text := _text("TARGETS")) else None


@dataclass(frozen=True)
class Settings:
    home: Path
    database_url: str
    broker_url: str
    storage_url: str
    s3_endpoint: str | None = None
    s3_public_endpoint: str | None = None
    url_lifetime_s: float = 3600
    lease_s: float = 30
    build_timeout_s: float = 1800
    lock_dir: Path = _LOCK_DIR
    targets_file: Path | None = None
    targets: Mapping[str, NamedTarget] = field(default_factory=dict)

    @classmethod
    def from_environment(cls) -> Self:
        data_home = os.environ.get("XDG_DATA_HOME") or "~/.local/share"
        home = Path(_text("HOME") or f"{data_home}/tunery").expanduser().resolve()
        return cls(
            home=home,
            database_url=_text("DATABASE_URL") or f"sqlite:///{home / 'tunery.db'}",
            broker_url=_text("BROKER_URL") or f"sqla+sqlite:///{home / 'broker.db'}",
            storage_url=_text("STORAGE_URL") or str(home / "blobs"),
            s3_endpoint=_text("S3_ENDPOINT"),
            s3_public_endpoint=_text("S3_PUBLIC_ENDPOINT"),
            url_lifetime_s=_seconds("URL_LIFETIME_S", cls.url_lifetime_s),
            lease_s=_seconds("LEASE_S", cls.lease_s),
            build_timeout_s=_seconds("BUILD_TIMEOUT_S", cls.build_timeout_s),
            lock_dir=lock_dir(),
            targets_file=targets_file(),
            targets=read_targets(targets_file()),
        )

    @property
    def scratch(self) -> Path:
        """For uploads and builds in progress. The system's temporary folder may be in memory."""
        return self.home / "scratch"


def _text(name: str) -> str | None:
    return os.environ.get(f"TUNERY_{name}") or None


def _seconds(name: str, default: float) -> float:
    text = _text(name)
    try:
        seconds = default if text is None else float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < float("inf"):
        raise InputError(
            "invalid_setting", f"TUNERY_{name} must be a number of seconds above 0, not {text!r}."
        )
    return seconds
