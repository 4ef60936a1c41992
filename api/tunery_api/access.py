"""Who is calling, and what they may do. Every route is guarded unless it says otherwise."""

import contextlib
import ipaddress
import os
import pwd
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from flask import Flask, g, request
from structlog.contextvars import bind_contextvars

from tunery.documents.releases import Actor
from tunery_api.problems import StatusError, wants_page
from tunery_api.public_url import SENT_HOST
from tunery_common.roles import DEFAULT_PROJECT, Role
from tunery_storage.store import Store
from tunery_storage.tokens import Tokens

Permission = Literal["read", "write", "pool", "metrics"]
OwnerCheck = Callable[[Mapping[str, Any]], bool]  # Of a request's WSGI environment.
_View = TypeVar("_View", bound=Callable[..., object])

PAGES = "pages"  # The only blueprint that takes a token from a cookie.
TOKEN_COOKIE = "tunery_token"

_ROLES: dict[Permission, tuple[Role, ...]] = {
    "read": ("reader", "writer", "operator"),
    "write": ("writer", "operator"),
    "pool": ("operator",),
    "metrics": ("monitor", "operator"),
}
_MAKE_A_TOKEN = (
    "With no tokens, the service answers only {}. "
    "To let others in, whoever runs it can make a token with `tunery tokens create`."
)
_FORWARDING = re.compile(
    r"via|(.+-)?(forwarded(-.+)?|(real|client|connecting|originating)-ip)", re.IGNORECASE
)


@dataclass(frozen=True)
class Caller:
    project: str
    role: Role
    actor: Actor

    @property
    def has_token(self) -> bool:
        return self.actor.token is not None

    @property
    def may_write(self) -> bool:
        return may(self.role, "write")


def _own_account() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # As in a container that is run under any number.
        return f"user {os.geteuid()}"


_OWNER = Caller(DEFAULT_PROJECT, "operator", Actor(name=_own_account()))


def needs(permission: Permission | None) -> Callable[[_View], _View]:
    """In place of the default: `read` for a GET, else `write`. None needs no token."""

    def mark(view: _View) -> _View:
        vars(view)["permission"] = permission
        return view

    return mark


def may(role: Role, permission: Permission) -> bool:
    return role in _ROLES[permission]


def require(permission: Permission) -> None:
    if not may(g.caller.role, permission):
        roles = " or ".join(_ROLES[permission])
        message = f"This needs the role {roles}, and the token's is {g.caller.role}."
        raise StatusError(403, "forbidden", message)


def guard_routes(app: Flask, store: Store, is_private: bool, is_owner: OwnerCheck | None) -> None:
    authenticator = _Authenticator(store.tokens, is_owner)
    rate_limit = app.extensions["tunery.replica"].rate_limit
    for name in ("openapi.spec", "static"):
        needs(None)(app.view_functions[name])

    @app.before_request
    def guard() -> None:
        usual: Permission = "read" if request.method in ("GET", "HEAD", "OPTIONS") else "write"
        view = app.view_functions.get(request.endpoint or "")
        permission: Permission | None = getattr(view, "permission", usual)
        if is_private:
            g.caller = _OWNER
            return
        authenticator.check_origin()
        if _is_unknown_page():  # Its error needs no token, but the page shows who is signed in.
            with contextlib.suppress(StatusError):
                g.caller = authenticator.caller()
        elif permission is not None:
            g.caller = authenticator.caller()
            bind_contextvars(project=g.caller.project)
            rate_limit.admit(g.caller.project)
            require(permission)


def _is_unknown_page() -> bool:
    return request.routing_exception is not None and wants_page()


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


class _Authenticator:
    def __init__(self, tokens: Tokens, is_owner: OwnerCheck | None) -> None:
        self._is_owner = is_owner
        self._tokens = tokens
        self._has_tokens = tokens.were_ever_made()

    def caller(self) -> Caller:
        """Of a request that has passed `check_origin`."""
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        is_page = request.blueprint == PAGES or _is_unknown_page()
        cookie = request.cookies.get(TOKEN_COOKIE) if is_page else None
        # Cookies know no ports, so with no tokens here it is that of another service on this host.
        if cookie and self._asks_for_tokens():
            scheme, secret = "bearer", cookie
        if scheme.lower() == "bearer":
            if token := self._tokens.find(secret.strip()):
                return Caller(token.project, token.role, Actor(name=token.name, token=token.id))
            raise _unauthorised("invalid_token", "The token is unknown, or was revoked.")
        if self._asks_for_tokens():
            how = "as `Authorization: Bearer TOKEN`, or in TUNERY_TOKEN"
            raise _unauthorised("token_required", f"Send an API token, {how}.")
        return _OWNER

    def check_origin(self) -> None:
        if self._has_tokens:
            return
        if (refusal := _from_elsewhere() or self._from_another()) and not self._asks_for_tokens():
            raise refusal

    def _from_another(self) -> StatusError | None:
        """A proxy may add no header, but then it runs under an account of its own."""
        if header := next(filter(_FORWARDING.fullmatch, request.headers.keys()), None):
            whom = f"direct requests, and this one has a proxy's {header} header"
            return StatusError(403, "forwarded", _MAKE_A_TOKEN.format(whom))
        if self._is_owner and not self._is_owner(request.environ):
            return StatusError(
                403, "not_owner", _MAKE_A_TOKEN.format("the account that started it")
            )
        return None

    def _asks_for_tokens(self) -> bool:
        """Once it does, it always will, so a health check then needs no database."""
        self._has_tokens = self._has_tokens or self._tokens.were_ever_made()
        return self._has_tokens


def _from_elsewhere() -> StatusError | None:
    """A web page can make a local browser call loopback, also under a name of the page's own."""
    if request.remote_addr and not is_loopback(request.remote_addr):
        return StatusError(403, "not_local", _MAKE_A_TOKEN.format("its own machine"))
    host = request.environ.get(SENT_HOST, request.headers.get("Host", ""))
    name = re.fullmatch(r"\[?(.*?)\]?(:\d+)?", host.lower())
    if not (name and is_loopback(name[1])):
        return StatusError(403, "invalid_host", _MAKE_A_TOKEN.format("as localhost or 127.0.0.1"))
    if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
        return StatusError(403, "invalid_origin", _MAKE_A_TOKEN.format("its own pages"))
    return None


def _unauthorised(code: str, message: str) -> StatusError:
    return StatusError(401, code, message, www_authenticate="Bearer")
