"""The last touch to what a browser gets: a page's headers, and an error as a page with a way on."""

from typing import NamedTuple

from flask import Response, g, make_response, redirect, render_template, request, url_for

from tunery.documents import Problem
from tunery_api.access import PAGES
from tunery_api.pages import csrf
from tunery_api.pages.base import blueprint
from tunery_api.problems import MEDIA_TYPE, wants_page

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "img-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_TITLES = {
    401: "This address is for programs",
    403: "Not allowed",
    404: "Not found",
    405: "Nothing to show here",
    409: "That cannot be done now",
    410: "The file is gone",
    413: "Too large",
    429: "Too many requests",
    500: "Something went wrong",
    503: "The service is not available",
    "invalid_link": "This link has expired",
    "invalid_form": "This form is out of date",
}
_FOR_PROGRAMS = "It needs a token in the request itself, which a browser does not send."
_DETAILS = {
    "not_found": "There is no page at this address. It may be mistyped, or cut short.",
    "method_not_allowed": "This address is where a form or a program sends something.",
    "bad_request": "The service could not read what the browser sent. Go back, and try again.",
    "request_entity_too_large": "The form holds more than the service takes.",
    "invalid_link": "A link to a file works for a limited time, and only if it is unchanged. "
    "The job's page has a new one.",
    "model_not_found": "The project has no such model. It may have been deleted.",
    "job_not_found": "The project has no such job. It may have been deleted, or be another's.",
    "token_required": _FOR_PROGRAMS,
    "invalid_token": _FOR_PROGRAMS,
}


class Link(NamedTuple):
    label: str
    url: str


@blueprint.after_app_request
def _finish(response: Response) -> Response:
    is_page, is_problem = request.blueprint == PAGES, response.content_type == MEDIA_TYPE
    if is_problem and not is_page:
        response.vary.add("Accept")
        is_page = wants_page()
    if is_page:
        response = _as_page(response) if is_problem else response
        csrf.set_cookie(response)
        for name, value in _HEADERS.items():
            response.headers.setdefault(name, value)
    return response


def _as_page(response: Response) -> Response:
    problem = Problem.model_validate_json(response.data)
    if problem.status == 401 and request.blueprint == PAGES:
        back = _own_path(request.url if request.method == "GET" else request.referrer)
        return make_response(redirect(url_for("pages.sign_in", next=back), 303))
    detail = _DETAILS.get(problem.code, problem.detail)
    if problem.code == "invalid_request" and request.blueprint != PAGES:
        detail = "This address is for programs, and something in it is wrong."
    title = _TITLES.get(problem.code) or _TITLES.get(problem.status, "That did not work")
    response.data = render_template("error.html", title=title, detail=detail, way=_way_on(problem))
    response.mimetype = "text/html"
    return response


def _way_on(problem: Problem) -> Link | None:
    """The nearest page that may help. The lists are always offered."""
    place = request.view_args or {}
    here = request.script_root + (_own_path(request.url) or "/")
    if problem.status in (429, 500, 503) and request.method == "GET":
        return Link("Try again", here)
    if problem.code == "invalid_query":
        return Link("Show the whole list", here.partition("?")[0])
    if "sha256" in place and request.blueprint != PAGES:
        return Link("Open the file's job", url_for("pages.find_file", sha256=place["sha256"]))
    if "job_id" in place and problem.code != "job_not_found":
        return Link("Open the job", url_for("pages.show_job", job_id=place["job_id"]))
    if "name" in place and problem.code not in ("release_not_found", "job_not_found"):
        name = place["name"].partition("@")[0] or place["name"]
        return Link("Open the release", url_for("pages.show_release", name=name))
    if request.method == "POST" and (back := _own_path(request.referrer)):
        return Link("Back to the form", request.script_root + back)
    if problem.status == 403 and "caller" in g and g.caller.has_token:
        return Link("Sign in with another token", url_for("pages.sign_in"))
    return None


def _own_path(url: str | None) -> str | None:
    """With its query, from the service's root. None if it lies elsewhere."""
    if not (url and url.startswith(request.url_root)):
        return None
    return "/" + url.removeprefix(request.url_root).lstrip("/\\")
