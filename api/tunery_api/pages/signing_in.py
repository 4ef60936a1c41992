"""A browser keeps its API token in a cookie. So a revoked token ends its sessions at once."""

import re

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tunery_api.access import TOKEN_COOKIE, may, needs
from tunery_api.context import store
from tunery_api.pages.base import blueprint


@blueprint.route("/sign-in", methods=["GET", "POST"])
@needs(None)
def sign_in() -> ResponseReturnValue:
    if request.method != "POST":
        return render_template("sign_in.html")
    secret = request.form.get("token", "").strip()
    if (token := store().tokens.find(secret)) is None:
        return render_template("sign_in.html", error="The token is unknown, or was revoked."), 403
    if not may(token.role, "read"):
        return render_template("sign_in.html", error=f"A {token.role} can read no pages."), 403
    wanted = request.args.get("next", "")
    is_ours = re.fullmatch(r"/[\w-][\w/?&=%.+-]*", wanted, re.ASCII)  # Never another host.
    response = redirect(request.script_root + wanted if is_ours else url_for(".home"), 303)
    response.set_cookie(
        TOKEN_COOKIE, secret, httponly=True, samesite="Lax", secure=request.is_secure
    )
    return response


@blueprint.post("/sign-out")
@needs(None)
def sign_out() -> ResponseReturnValue:
    response = redirect(url_for(".sign_in"), 303)
    response.delete_cookie(TOKEN_COOKIE)
    return response
