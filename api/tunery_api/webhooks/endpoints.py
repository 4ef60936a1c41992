"""The entries of the file that TUNERY_WEBHOOKS names. No client can add to them."""

import base64
import hmac
import re
from pathlib import Path
from typing import Any

import httpx
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from tunery.errors import invalid_fields
from tunery_common.toml_files import invalid_file, read_tables

_VARIABLE = "TUNERY_WEBHOOKS"
_SECRET_PREFIX = "whsec_"
_KEY_BYTES = range(24, 65)


class Endpoint(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    url: str = Field(repr=False)
    # Several, while a receiver changes over to a new one.
    keys: list[bytes] = Field(alias="secret", min_length=1, repr=False)
    projects: list[str] | None = None  # None is all of them.

    @field_validator("url")
    @classmethod
    def _is_web(cls, url: str) -> str:
        try:
            if (parsed := httpx.URL(url)).scheme in ("http", "https") and parsed.host:
                return url
        except httpx.InvalidURL:
            pass
        raise ValueError("it must be an http:// or https:// URL")

    @field_validator("keys", mode="before")
    @classmethod
    def _decoded(cls, secrets: Any) -> list[bytes]:
        return [_key(secret) for secret in (secrets if isinstance(secrets, list) else [secrets])]

    def headers(self, message_id: str, timestamp: int, body: bytes) -> dict[str, str]:
        content = f"{message_id}.{timestamp}.".encode() + body
        signatures = (base64.b64encode(hmac.digest(key, content, "sha256")) for key in self.keys)
        return {
            "Content-Type": "application/json",
            "webhook-id": message_id,
            "webhook-timestamp": str(timestamp),
            "webhook-signature": " ".join(f"v1,{each.decode()}" for each in signatures),
        }


class Endpoints(dict[str, Endpoint]):
    def of(self, project: str) -> list[str]:
        return [n for n, each in self.items() if each.projects is None or project in each.projects]


def read_endpoints(path: Path | None) -> Endpoints:
    endpoints = Endpoints()
    for name, fields in read_tables(_VARIABLE, path, "webhooks").items() if path else ():
        if not (isinstance(fields, dict) and re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII)):
            problem = "it must be a table, [webhooks.NAME], whose name is letters, digits or dashes"
            raise invalid_file(_VARIABLE, path, f"webhook {name!r}: {problem}")
        try:
            endpoints[name] = Endpoint.model_validate(fields)
        except ValidationError as error:  # Its own text would quote the secret.
            raise invalid_file(
                _VARIABLE, path, f"webhook {name!r}: {invalid_fields(error)}"
            ) from None
    return endpoints


def _key(secret: Any) -> bytes:
    try:
        key = base64.b64decode(str(secret).strip().removeprefix(_SECRET_PREFIX), validate=True)
    except ValueError:
        key = b""
    if len(key) not in _KEY_BYTES:
        raise ValueError("it must be whsec_ and the base64 of 24 to 64 random bytes")
    return key
