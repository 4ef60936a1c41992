"""A client of the named server, or else of a private service on TUNERY_HOME."""

import contextlib

from tunery.client import Client
from tunery.settings import Settings


def connect(server: str | None) -> contextlib.AbstractContextManager[Client]:
    if server:
        return Client(server)
    from tunery_cli.private import private_service

    return private_service(Settings.from_environment())
