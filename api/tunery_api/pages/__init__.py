"""The web pages: rendered here, with nothing from another host. They work without scripts."""

from tunery_api.pages import compiling, jobs, lists, releases, reports, responses, signing_in
from tunery_api.pages.base import blueprint

__all__ = [
    "blueprint",
    "compiling",
    "jobs",
    "lists",
    "releases",
    "reports",
    "responses",
    "signing_in",
]
