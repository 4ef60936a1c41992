"""What all pages share: their blueprint, their guard against forgery, and their filters."""

from importlib.resources import files
from typing import Any

from apiflask import APIBlueprint
from flask import Response, g, request
from pydantic import ValidationError

from tunery.errors import Document, InputError
from tunery_api.access import PAGES, needs
from tunery_api.pages import csrf
from tunery_api.pages.wording import for_page
from tunery_common.quantities import in_bytes, in_digits

blueprint = APIBlueprint(PAGES, __name__, enable_openapi=False)
blueprint.before_request(csrf.check_request)
blueprint.add_app_template_filter(in_digits, "digits")
blueprint.add_app_template_filter(in_bytes, "bytes")
blueprint.add_app_template_filter(for_page)

_ROWS = 50
_QUERY_FAULTS = {
    "state": "A job is queued, running, succeeded, failed or cancelled, and has no other state.",
    "name": "The name to search for is longer than any that is kept.",
    "target": "The target to search for has too long a name.",
}


def page_query(kind: type[Document]) -> Document:
    """What a list is asked for. A form sends its empty fields too."""
    texts = {name: "".join(filter(str.isprintable, text)) for name, text in request.args.items()}
    given = {
        n: text.strip() for n, text in texts.items() if text.strip() and n in kind.model_fields
    }
    try:
        return kind.model_validate({"limit": _ROWS} | given)
    except ValidationError as error:
        damaged = "This link to a list is damaged, or was cut short."
        message = _QUERY_FAULTS.get(str(error.errors()[0]["loc"][0]), damaged)
        raise InputError("invalid_query", message) from error


@blueprint.get("/theme.css")
@needs(None)
def theme() -> Response:
    return Response(files("tunery_common").joinpath("theme.css").read_text(), mimetype="text/css")


@blueprint.app_context_processor
def _for_every_page() -> dict[str, Any]:
    return {"caller": g.get("caller"), "csrf_field": csrf.field}
