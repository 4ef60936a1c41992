"""The API of `tunery serve`. Its arguments are the socket's descriptor and how many processes.

Gunicorn's own command imports from the current folder, and takes options from the environment.
"""

import logging
import resource
import socket
import sys
from typing import Any

import gevent.socket
from gevent.threadpool import ThreadPool
from gunicorn.app.base import BaseApplication
from gunicorn.workers.ggevent import GeventWorker

from tunery_api.replica import Replica
from tunery_api.threads import Threads
from tunery_api.wsgi import application
from tunery_cli.service_log import start_logging
from tunery_common.processes import collect_less_often
from tunery_common.settings import Settings

_CHUNK = 2**16
_MOST_CONNECTIONS = 10_000
_FILES_PER_CONNECTION = 4  # An upload has its socket, its folder's lock and its file.


class _Worker(GeventWorker):
    def patch(self) -> None:
        """Only clients' sockets wait on the loop. All else runs in threads, and may block."""
        self.sockets: list[Any] = [
            gevent.socket.socket(each.FAMILY, socket.SOCK_STREAM, fileno=each.sock.detach())
            for each in self.sockets
        ]

    def handle_request(self, listener_name: Any, request: Any, *client: Any) -> None:
        try:
            super().handle_request(listener_name, request, *client)
        finally:
            if not self._discard_body(request):
                raise StopIteration  # Closes the connection.

    def _discard_body(self, request: Any) -> bool:
        """Closing on a client that still sends can lose it the refusal, so it gets a few seconds.

        Gunicorn's own way never lets other clients have a turn while this one keeps up.
        """
        with self.timeout_ctx():
            while request.body.read(_CHUNK):
                gevent.sleep()
            return True
        return False


def _allow_many_files() -> int:
    """Returns how many. The usual soft limit of 1,024 is there only for programs that `select`."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


class _Server(BaseApplication):
    def __init__(self, descriptor: int, processes: int) -> None:
        self._settings = Settings.from_environment()
        self._replica = Replica(self._settings.limits, processes)
        self._descriptor = descriptor
        super().__init__()

    def load_config(self) -> None:
        connections = min(_allow_many_files() // _FILES_PER_CONNECTION, _MOST_CONNECTIONS)
        options = {
            "bind": f"fd://{self._descriptor}",
            "worker_class": _Worker,
            "workers": self._replica.processes,
            "worker_connections": connections,
            "keepalive": 5,  # Also how long a request's headers may take.
            "graceful_timeout": 20,
            "loglevel": "warning",
            "control_socket_disable": True,
            "on_starting": lambda _: self._start_logging(),
        }
        for name, value in options.items():
            self.cfg.set(name, value)

    def load(self) -> Any:
        """In each process, which gunicorn has forked."""
        return application(self._settings, self._replica, Threads(ThreadPool))

    def _start_logging(self) -> None:
        start_logging(self._settings)
        own = logging.getLogger("gunicorn.error")
        own.handlers, own.propagate = [], True


if __name__ == "__main__":
    collect_less_often()
    _Server(*map(int, sys.argv[1:])).run()
