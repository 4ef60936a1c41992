"""Every error leaves as an RFC 9457 problem document with a stable `code`."""

import logging
from http import HTTPStatus
from typing import Any

from apiflask import APIFlask, HTTPError
from flask import Response, g, request
from flask.json.provider import DefaultJSONProvider
from werkzeug.exceptions import HTTPException

from tunery.documents import Problem
from tunery.errors import (
    HTTP_STATUSES,
    InputError,
    TuneryError,
)
from tunery_common.full_disk import disk_full, tells_of_full_disk

MEDIA_TYPE = "application/problem+json"

logger = logging.getLogger(__name__)

_RETRY_AFTER_S = 5
_WHOLE_BODY = "_schema"  # What APIFlask calls the field of an error that has none.


class StatusError(TuneryError):
    """One that only HTTP knows."""

    def __init__(self, status: int, code: str, message: str, **headers: str) -> None:
        super().__init__(code, message)
        self.status = status
        self.headers = {name.replace("_", "-").title(): value for name, value in headers.items()}


class _ExplainingJson(DefaultJSONProvider):
    """Flask's own answer to a malformed body names no cause."""

    def loads(self, s: str | bytes, **kwargs: Any) -> Any:
        try:
            return super().loads(s, **kwargs)
        except (ValueError, RecursionError) as error:
            raise InputError("invalid_request", f"The body is not valid JSON: {error}") from error


def problem(status: int, code: str, detail: str) -> Response:
    printable = detail.encode(errors="backslashreplace").decode()  # It may quote the request.
    document = Problem(title=HTTPStatus(status).phrase, status=status, detail=printable, code=code)
    headers = {"Retry-After": str(_RETRY_AFTER_S)} if status in (429, 503) else {}
    return Response(document.model_dump_json(), status, headers, content_type=MEDIA_TYPE)


def wants_page() -> bool:
    """Whether it is a browser's request, whose errors `pages.responses` turns into pages."""
    best = request.accept_mimetypes.best_match([MEDIA_TYPE, "application/json", "text/html"])
    # Java's own HTTP client asks for HTML by default.
    return best == "text/html" and not request.user_agent.string.startswith("Java/")


def register_problems(app: APIFlask) -> None:
    app.json = _ExplainingJson(app)

    @app.errorhandler(StatusError)
    def refused(error: StatusError) -> Response:
        response = problem(error.status, error.code, error.message)
        response.headers.update(error.headers)
        return response

    @app.errorhandler(TuneryError)
    def ours(error: TuneryError) -> Response:
        status = next((s for kind, s in HTTP_STATUSES.items() if isinstance(error, kind)), 500)
        if status >= 500:
            logger.warning("%s", error)
            if "caller" not in g:  # The cause names hosts and accounts.
                return problem(status, error.code, "The service is not ready. Its log says why.")
        return problem(status, error.code, error.message)

    @app.errorhandler(HTTPError)
    def invalid_body(error: HTTPError) -> Response:
        detail: Any = error.detail
        fields = [
            f"{field}: " * (field != _WHOLE_BODY) + " ".join(causes).removeprefix("Value error, ")
            for by_field in detail.values()
            for field, causes in by_field.items()
        ]
        return problem(error.status_code, "invalid_request", "; ".join(fields))

    @app.errorhandler(HTTPException)
    def protocol(error: HTTPException) -> Response:
        code = error.name.lower().replace(" ", "_")
        response = problem(error.code or 500, code, error.description or error.name)
        response.headers.extend((k, v) for k, v in error.get_headers() if k != "Content-Type")
        return response

    @app.errorhandler(Exception)
    def unexpected(error: Exception) -> Response:
        if isinstance(error, OSError) and tells_of_full_disk(error):
            return ours(disk_full())
        logger.error("request failed", exc_info=error)
        return problem(500, "internal_error", "The server failed. Its log has the details.")
