"""What the routes share: strict requests, pages and errors."""

from pydantic import BaseModel, ConfigDict, Field


class Request(BaseModel):
    # A misspelt option must not be ignored.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class PageRequest(Request):
    after: str | None = Field(
        default=None,
        pattern=r"^[0-9]{1,12}\.[0-9]{1,20}_[0-9a-f]{1,64}$",
        description="The `next` of the page before.",
    )
    limit: int = Field(default=100, ge=1, le=1000)


class Page(BaseModel):
    next: str | None = Field(description="Null on the last page.")


class Problem(BaseModel):
    """An RFC 9457 problem document."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    code: str
