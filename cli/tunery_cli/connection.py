"""A client of the named server, or else of a private service on TUNERY_HOME."""

import contextlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tunery.client.client import Client


def connect(server: str | None) -> contextlib.AbstractContextManager["Client"]:
    if server:
        from tunery.client.client import Client

        return Client(server)
    from tunery_cli.private import private_service
    from tunery_common.settings import Settings

    return private_service(Settings.from_environment())
