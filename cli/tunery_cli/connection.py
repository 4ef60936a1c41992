"""A client of the named server, or else of a private service on TUNERY_HOME."""

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunery.client import Client


def connect(server: str | None) -> contextlib.AbstractContextManager["Client"]:
    if server:
        from tunery.client import Client

        return Client(server)
    from tunery.settings import Settings
    from tunery_cli.private import private_service

    return private_service(Settings.from_environment())
