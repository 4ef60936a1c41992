"""Gives each request an id, a line in the log and a place in the metrics."""

import logging
import re
import time
import uuid

from flask import Flask, Response, g, request
from structlog.contextvars import bind_contextvars, clear_contextvars

from tunery_api.request_times import RequestTimes

logger = logging.getLogger(__name__)

_HEADER = "X-Request-Id"
_ROUTINE = ("/healthz", "/readyz", "/metrics")


def log_requests(app: Flask, times: RequestTimes) -> None:
    @app.before_request
    def begin() -> None:
        given = request.headers.get(_HEADER, "")
        g.request_id = given if re.fullmatch(r"[A-Za-z0-9_.-]{1,64}", given) else uuid.uuid4().hex
        g.began = time.perf_counter()
        bind_contextvars(request_id=g.request_id)
        if job_id := (request.view_args or {}).get("job_id"):
            bind_contextvars(job_id=job_id)

    @app.after_request
    def end(response: Response) -> Response:
        seconds, status = time.perf_counter() - g.began, response.status_code
        # Labels come from a fixed set, whatever was asked for.
        route = f"{request.method} {request.url_rule}" if request.url_rule else "unknown"
        times.observe(route, status, seconds)
        fields = {"method": request.method, "status": status, "ms": round(1000 * seconds, 1)}
        level = logging.DEBUG if request.path in _ROUTINE else logging.INFO
        # The query stays out, since it can hold a signature.
        logger.log(level, "request", extra=fields | {"path": request.path})
        response.headers[_HEADER] = g.request_id
        return response

    app.teardown_request(lambda _: clear_contextvars())
