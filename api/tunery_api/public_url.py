"""Makes each request look as if it had come to TUNERY_PUBLIC_URL, whatever a proxy made of it.

Every link, redirect and cookie follows from the request's scheme, host and root.
"""

from collections.abc import Iterable
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

SENT_HOST = "tunery.sent_host"  # The Host header as it came.


def at_public_url(application: WSGIApplication, url: str) -> WSGIApplication:
    public = urlsplit(url)
    root = public.path

    def serve(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("SCRIPT_NAME", "") + environ["PATH_INFO"]
        # A health check comes without the root, and so does all from a proxy that strips it.
        if path == root or path.startswith(f"{root}/"):
            path = path.removeprefix(root)
        environ[SENT_HOST] = environ.get("HTTP_HOST", "")
        environ.update(HTTP_HOST=public.netloc, SCRIPT_NAME=root, PATH_INFO=path)
        environ["wsgi.url_scheme"] = public.scheme
        return application(environ, start_response)

    return serve
