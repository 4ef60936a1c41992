"""What the service's health checks answer."""

from typing import Literal

from pydantic import BaseModel, Field


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Readiness(Health):
    checked: list[str]
    broker: Literal["ok", "unavailable"] = Field(default="ok", description="Jobs run without it.")
