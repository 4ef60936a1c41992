"""The API process of `tunery serve`. Its argument is the descriptor of the socket to serve.

Gunicorn's own command imports from the current folder, and takes options from the environment.
"""

import logging
import sys
from typing import Any

from gunicorn.app.base import BaseApplication

from tunery_cli.service_log import start_logging
from tunery_common.processes import collect_less_often
from tunery_common.settings import Settings


def _on_starting(_arbiter: Any) -> None:
    collect_less_often()
    start_logging(Settings.from_environment())
    own = logging.getLogger("gunicorn.error")
    own.handlers, own.propagate = [], True


_SETTINGS = {
    # Threads, so that a long upload neither blocks other requests nor counts as a hung worker.
    "worker_class": "gthread",
    "workers": 1,
    "threads": 16,
    "graceful_timeout": 20,
    "loglevel": "warning",
    "control_socket_disable": True,
    "on_starting": _on_starting,
}


class _Server(BaseApplication):
    def load_config(self) -> None:
        for name, value in (_SETTINGS | {"bind": f"fd://{sys.argv[1]}"}).items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        from tunery_api.wsgi import application  # In the worker, which gunicorn forks.

        return application()


if __name__ == "__main__":
    _Server().run()
