"""A release: a name for the jobs whose artifacts are in use, with its versions and its history."""

import re
from datetime import datetime
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, BaseModel, Field

from tunery.documents.base import Page, PageRequest, Request
from tunery.documents.gates import JobGates
from tunery.errors import InputError, NotFoundError, quoted

SUPERSEDED = "superseded"

_NAME = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
_TARGET = r"^\w[\w.-]*$"  # A client names a folder after it.
_MOST_TARGETS = 64


def is_job_id(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{32}", text) is not None


def _name_problem(name: str) -> str | None:
    if is_job_id(name):
        return f"{name!r} would be taken for a job's id. Give the release another name"
    if not re.fullmatch(_NAME, name):
        return (
            f"{name[:100]!r} is no name for a release. Use up to 64 letters, digits, dots, dashes "
            "and underscores, and begin with a letter or a digit"
        )
    return None


def check_release_name(name: str) -> str:
    if problem := _name_problem(name):
        raise InputError("invalid_request", f"{problem}.")
    return name


def _valid_name(name: str) -> str:
    if problem := _name_problem(name):
        raise ValueError(problem)
    return name


ReleaseName = Annotated[
    str, AfterValidator(_valid_name), Field(json_schema_extra={"pattern": f"^{_NAME}$"})
]


class Reference(NamedTuple):
    """`fraud` is whichever version is current, and `fraud@3` is always the third."""

    name: str
    version: int | None = None

    @classmethod
    def of(cls, text: str) -> Self:
        if match := re.fullmatch(f"({_NAME})(?:@([0-9]{{1,9}}))?", text):
            return cls(match[1], int(match[2]) if match[2] else None)
        message = f"There is no release {text!r}. Write its name, or a version as in fraud@3."
        raise NotFoundError("release_not_found", message)

    def __str__(self) -> str:
        return self.name if self.version is None else f"{self.name}@{self.version}"


class Actor(BaseModel):
    name: str = Field(description="The token's name or, with no tokens, the service's account.")
    token: str | None = Field(default=None, description="The token's id.")

    def __str__(self) -> str:
        if self.token is None:
            return self.name
        return f"{self.name} (token {self.token})" if self.name else f"token {self.token}"


class ReleaseTarget(BaseModel):
    name: str = Field(pattern=_TARGET, description="As its first job asked for it, such as `host`.")
    hardware: str = Field(description="What that name resolved to for this job.")
    job: str
    model: str
    model_name: str | None
    latency_ms: float | None
    files: list[str]
    url: str | None = Field(
        default=None,
        description="The bundle's, if it has one. It needs a token, and stays the same.",
    )


class Release(BaseModel):
    """One version of a release."""

    name: str
    version: int
    current: int = Field(description="The version that the name alone stands for.")
    previous: int | None = Field(description="What a rollback from this version returns to.")
    targets: list[ReleaseTarget]
    moved_at: datetime = Field(description="When this version last became current.")
    moved_by: Actor

    @property
    def reference(self) -> Reference:
        return Reference(self.name, self.version)

    def target(self, name: str) -> ReleaseTarget:
        """By its own name, or else by that of its hardware."""
        named = {each.hardware: each for each in self.targets}
        named |= {each.name: each for each in self.targets}
        if name not in named:
            names = quoted(each.name for each in self.targets)
            message = f"{self.reference} has no target {name!r}. It has {names}."
            raise NotFoundError("target_not_found", message)
        return named[name]


class ReleasePageRequest(PageRequest):
    after: str | None = Field(
        default=None, pattern=f"^{_NAME}$", description="The `next` of the page before."
    )


class ReleasePage(Page):
    """In the order of their names."""

    releases: list[Release]


class Move(BaseModel):
    """One change of a release's current version."""

    release: str
    number: int = Field(description="It counts the release's moves, from 1.")
    action: Literal["promoted", "rolled_back"]
    version: int
    replaced: int | None = Field(description="The version that was current until then.")
    jobs: dict[str, str] = Field(description="The version's, by target.")
    moved_at: datetime
    moved_by: Actor
    is_pruned: bool = Field(default=False, description="Whether the version has been given up.")


class HistoryRequest(PageRequest):
    after: str | None = Field(
        default=None, pattern="^[0-9]{1,9}$", description="The `next` of the page before."
    )


class HistoryPage(Page):
    moves: list[Move]


class Promotion(Request):
    jobs: list[str] = Field(
        min_length=1, max_length=_MOST_TARGETS, description="At most one for each target."
    )
    gates: JobGates | None = Field(default=None, description="Beside those of each job.")
    drop_others: bool = Field(
        default=False, description="Leave out the targets that these jobs are not for."
    )
    if_newer: bool = Field(
        default=False, description="Refuse to replace a job that was submitted later."
    )


class Rollback(Request):
    to: int | None = Field(
        default=None, ge=1, lt=10**9, description="By default the current version's `previous`."
    )


class ReleasePruning(Request):
    keep: int = Field(ge=0, lt=10**9, description="How many rollbacks must stay possible.")
    dry_run: bool = False


class PrunedVersions(BaseModel):
    removed: list[int]
    kept: list[int]
