"""What APIFlask cannot derive for the OpenAPI document: streamed bodies, tokens and errors."""

from typing import Any

from tunery.documents import IDEMPOTENCY_KEY, Problem
from tunery_api.problems import MEDIA_TYPE

_FILE = {"type": "string", "contentMediaType": "application/octet-stream"}
_FILES = {"properties": {"file": {"type": "array", "items": _FILE}}, "required": ["file"]}
_MULTIPART_BODIES: dict[str, dict[str, Any]] = {
    "/v1/models": _FILES,
    "/v1/records/import": _FILES,
    "/v1/calibrations": {
        "properties": {"file": {"type": "array", "items": _FILE}, "name": {"type": "string"}},
        "required": ["file"],
    },
    "/v1/pins": {"properties": {"file": _FILE}, "required": ["file"]},
    "/v1/samples": {"properties": {"inputs": _FILE, "outputs": _FILE}, "required": ["inputs"]},
}
_KEY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "The same key and request take effect once.",
    "schema": {"type": "string", "pattern": f"^{IDEMPOTENCY_KEY}$"},
}
_WITH_KEYS = ("/v1/jobs", "/v1/releases/{name}/promote", "/v1/releases/{name}/rollback")
_RELEASED_FILE = "/v1/releases/{name}/targets/{target}/{file}"
_DOWNLOAD = {
    "303": {"description": "To a signed link, which needs no token."},
    "200": {"description": "What that link gives.", "content": {"application/octet-stream": {}}},
}
_OPEN = ("/healthz", "/readyz")
_TOO_LONG = {
    "description": "The HTTP server refuses a URL of over 4 KB, before the API sees it.",
    "content": {"text/html": {}},
}
_PROBLEM = {
    "description": "An RFC 9457 problem document.",
    "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
}


def complete_spec(spec: Any) -> dict[str, Any]:
    spec["components"]["schemas"]["Problem"] = Problem.model_json_schema()
    for path, schema in _MULTIPART_BODIES.items():
        content = {"multipart/form-data": {"schema": {"type": "object", **schema}}}
        spec["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    for path in _WITH_KEYS:
        spec["paths"][path]["post"].setdefault("parameters", []).append(_KEY_HEADER)
    spec["paths"][_RELEASED_FILE]["get"]["responses"] = dict(_DOWNLOAD)
    spec["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for path, operations in spec["paths"].items():
        for operation in operations.values():
            operation["security"] = [] if path in _OPEN else [{"token": []}]
            operation["responses"] |= {"414": _TOO_LONG, "default": _PROBLEM}
    return spec
