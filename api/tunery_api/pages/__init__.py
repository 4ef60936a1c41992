"""The web pages: rendered here, with nothing from another host. They work without scripts."""

from tunery_api.pages import jobs, lists, models, releases, signing_in
from tunery_api.pages.base import blueprint

__all__ = ["blueprint", "jobs", "lists", "models", "releases", "signing_in"]
