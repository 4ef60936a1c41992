"""A Celery application that takes its settings from Tunery's alone."""

import logging
import os
import ssl
from types import ModuleType
from typing import Any
from urllib.parse import parse_qs, urlencode, urlsplit

from celery import Celery
from celery.loaders.app import AppLoader

logger = logging.getLogger(__name__)

_REDIS = {"socket_connect_timeout": 2, "socket_timeout": 3, "socket_keepalive": True}
_CHECKED_REDIS = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}


class _Loader(AppLoader):
    def import_from_cwd(self, module: str, imp: Any = None, package: Any = None) -> ModuleType:
        """Never from the current folder, which may hold anyone's files."""
        return self.import_module(module, package)


def celery_app(broker_url: str) -> Celery:
    # Celery prefers these to what it is given, and reads them at each use.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        logger.warning("%s is ignored. Tunery's broker is set by TUNERY_BROKER_URL.", name)
        del os.environ[name]
    app = Celery("tunery", loader=_Loader, fixups=[], set_as_current=False)
    app.set_default()  # Else Celery makes a default of its own, which runs a celeryconfig.py.
    app.conf.update(_broker_settings(broker_url))
    return app


def _broker_settings(url: str) -> dict[str, Any]:
    """Left to itself, Celery accepts any certificate."""
    parts, settings = urlsplit(url), dict[str, Any]()
    if parts.scheme.startswith("redis"):
        settings["broker_transport_options"] = _REDIS
    if parts.scheme == "rediss":  # In the URL, since one option there hides all that are not.
        lacking = {k: v for k, v in _CHECKED_REDIS.items() if k not in parse_qs(parts.query)}
        url = parts._replace(
            query="&".join(filter(None, [parts.query, urlencode(lacking)]))
        ).geturl()
    if parts.scheme == "amqps":
        checks = {"cert_reqs": ssl.CERT_REQUIRED, "server_hostname": parts.hostname}
        settings["broker_use_ssl"] = checks
    return settings | {"broker_url": url}
