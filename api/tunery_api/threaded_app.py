"""A Flask application whose bodies pass on the event loop, and whose functions run in threads."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from apiflask import APIFlask
from flask import Response, request
from flask.typing import ResponseReturnValue
from werkzeug.wsgi import ClosingIterator

from tunery_api.context import threads
from tunery_api.multipart import is_upload, is_upload_view, receiving
from tunery_api.threads import Pool

_PROBES = ("/healthz", "/readyz")
_STALL_S = 300


class ThreadedApp(APIFlask):
    def ensure_sync(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Flask calls every view, hook and error handler through this."""
        if func is receive_small_body:
            return func
        pool: Pool = "probes" if request and request.path in _PROBES else "requests"
        pool = "ingestion" if is_upload_view(func) else pool
        return lambda *args, **options: threads().run(pool, partial(func, *args, **options))

    def dispatch_request(self) -> ResponseReturnValue:
        """No file is received before every guard has passed."""
        with receiving() if is_upload() else contextlib.nullcontext():
            return super().dispatch_request()

    def process_response(self, response: Response) -> Response:
        if (response := super().process_response(response)).is_streamed:
            close = getattr(response.response, "close", None)
            response.response = ClosingIterator(threads().pull(response.iter_encoded()), close)
        return response


def receive_small_body() -> None:
    """Register it after the guards, and before anything that reads a form."""
    if connection := request.environ.get("gunicorn.socket"):
        connection.settimeout(_STALL_S)  # Or a client that vanishes keeps its files for ever.
    if request.endpoint and not is_upload():
        request.get_data()
