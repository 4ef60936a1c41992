"""A browser keeps its API token in a cookie. So a revoked token ends its sessions at once."""

import re

from flask import redirect, render_template, request, url_for
from flask.typing import ResponseReturnValue

from tunery_api.access import TOKEN_COOKIE, may, needs
from tunery_api.context import store
from tunery_api.pages.base import blueprint
from tunery_api.pages.csrf import cookie_options
from tunery_api.pages.forms import Form


@blueprint.route("/sign-in", methods=["GET", "POST"])
@needs(None)
def sign_in() -> ResponseReturnValue:
    form = Form(request.form)
    if request.method != "POST":
        return render_template("sign_in.html", form=form)
    if (token := store().tokens.find(secret := form.text("token"))) is None:
        form.refuse("token", "The token is unknown, or was revoked.")
    elif not may(token.role, "read"):
        form.refuse("token", f"A {token.role} can read no pages.")
    if form.errors:
        return render_template("sign_in.html", form=form), 403
    wanted = request.args.get("next", "")
    is_ours = re.fullmatch(r"/[\w-][^\\\s]*", wanted) and wanted.isprintable()  # No other host.
    response = redirect(request.script_root + wanted if is_ours else url_for(".home"), 303)
    response.set_cookie(TOKEN_COOKIE, secret, **cookie_options())
    return response


@blueprint.post("/sign-out")
@needs(None)
def sign_out() -> ResponseReturnValue:
    response = redirect(url_for(".sign_in"), 303)
    response.delete_cookie(TOKEN_COOKIE, **cookie_options())
    return response
