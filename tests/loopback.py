"""A WSGI application on a real loopback port, in the test's own process."""

import contextlib
import threading

from werkzeug.serving import make_server


@contextlib.contextmanager
def serving(application):
    """Gives its URL."""
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.shutdown()
