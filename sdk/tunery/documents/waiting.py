"""Why a job has not started yet."""

from pydantic import BaseModel, Field


class Waiting(BaseModel):
    place: int | None = Field(default=None, description="Its place in the queue, from 1.")
    reason: str
    message: str = Field(description="The place and the reason, for people to read.")
