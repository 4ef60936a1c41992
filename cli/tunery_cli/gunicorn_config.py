"""Settings for the gunicorn of `tunery serve`."""

import logging
from typing import Any

from tunery.processes import collect_less_often
from tunery.settings import Settings
from tunery_cli.service_log import start_logging

# Threads, so that a long upload neither blocks other requests nor counts as a hung worker.
worker_class = "gthread"
workers = 1
threads = 16
graceful_timeout = 20
loglevel = "warning"
control_socket_disable = True


def on_starting(_arbiter: Any) -> None:
    collect_less_often()
    start_logging(Settings.from_environment())
    own = logging.getLogger("gunicorn.error")
    own.handlers, own.propagate = [], True
