"""What all pages share: their headers, their guard against forgery, and errors as pages."""

from importlib.resources import files
from typing import Any

from apiflask import APIBlueprint
from flask import Response, g, make_response, redirect, render_template, request, url_for

from tunery.documents import Problem
from tunery.errors import Document, validated
from tunery_api.access import PAGES, needs
from tunery_api.pages import csrf
from tunery_api.problems import MEDIA_TYPE
from tunery_common.quantities import in_bytes, in_digits

blueprint = APIBlueprint(PAGES, __name__, enable_openapi=False)
blueprint.before_request(csrf.check_request)
blueprint.add_app_template_filter(in_digits, "digits")
blueprint.add_app_template_filter(in_bytes, "bytes")

_ROWS = 50
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def page_query(kind: type[Document]) -> Document:
    """What a list is asked for. A form sends its empty fields too."""
    given = {
        name: text for name, text in request.args.items() if text and name in kind.model_fields
    }
    return validated(kind, {"limit": _ROWS} | given)


@blueprint.get("/theme.css")
@needs(None)
def theme() -> Response:
    return Response(files("tunery_common").joinpath("theme.css").read_text(), mimetype="text/css")


@blueprint.context_processor
def _for_every_page() -> dict[str, Any]:
    return {"caller": g.get("caller"), "csrf_field": csrf.field}


@blueprint.after_request
def _finish(response: Response) -> Response:
    if response.content_type == MEDIA_TYPE:
        response = _as_page(response)
    csrf.set_cookie(response)
    for name, value in _HEADERS.items():
        response.headers.setdefault(name, value)
    return response


def _as_page(response: Response) -> Response:
    problem = Problem.model_validate_json(response.data)
    if problem.status == 401:
        back = request.full_path.removesuffix("?") if request.method == "GET" else None
        return make_response(redirect(url_for(".sign_in", next=back), 303))
    response.data, response.mimetype = render_template("error.html", problem=problem), "text/html"
    return response
