"""Refuses a form that another site has made the browser send.

Two checks must pass: the browser says that the form is from our own origin, and the form holds a
value that follows from cookies which no other site can read.
"""

import hmac
import secrets
from collections.abc import Mapping
from typing import Any

from flask import Response, g, request
from markupsafe import Markup

from tunery_api.access import TOKEN_COOKIE
from tunery_api.multipart import is_upload
from tunery_api.problems import StatusError

_COOKIE, _FIELD = "tunery_csrf", "csrf"
_SIGNING = ("pages.sign_in", "pages.sign_out")


def cookie_options() -> dict[str, Any]:
    path = request.script_root or "/"
    return {"path": path, "secure": request.is_secure, "httponly": True, "samesite": "Lax"}


def field() -> Markup:
    g.csrf_seed = request.cookies.get(_COOKIE) or g.get("csrf_seed") or secrets.token_hex(24)
    return Markup('<input type="hidden" name="{}" value="{}">').format(_FIELD, _value(g.csrf_seed))


def set_cookie(response: Response) -> None:
    if "csrf_seed" in g and _COOKIE not in request.cookies:
        response.set_cookie(_COOKIE, g.csrf_seed, **cookie_options())


def check_request() -> None:
    if request.method in ("GET", "HEAD", "OPTIONS"):
        return
    if (is_ours := _is_from_our_origin()) is False:
        raise _forged()
    # A page may be older than the cookies, and signing in or out must work from it all the same.
    if request.endpoint in _SIGNING and is_ours:
        return
    if not is_upload():  # Its view streams the form to disk, and calls `check_fields` itself.
        check_fields(request.form)


def check_fields(form: Mapping[str, str]) -> None:
    seed, sent = request.cookies.get(_COOKIE), form.get(_FIELD, "")
    if not (seed and sent.isascii() and hmac.compare_digest(sent, _value(seed))):
        message = "This form was out of date, so nothing was done. Check it, and send it again."
        raise StatusError(403, "invalid_form", message)


def _is_from_our_origin() -> bool | None:
    """None if the request does not say, as a browser's always does."""
    # The first is right behind any proxy, but browsers send it only over HTTPS and to loopback.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return None if request.origin is None else request.origin.partition("://")[2] == request.host


def _value(seed: str) -> str:
    """It depends on the token, so that a site which can set our cookies cannot choose it."""
    token = request.cookies.get(TOKEN_COOKIE, "")
    return hmac.new(token.encode(), seed.encode(), "sha256").hexdigest()


def _forged() -> StatusError:
    message = "This form came from another site, so nothing was done. Open its page here instead."
    return StatusError(403, "foreign_form", message)
