"""Assembles the Flask application."""

from apiflask import APIFlask

from tunery.constants import VERSION
from tunery_api import pages
from tunery_api.access import OwnerCheck, guard_routes
from tunery_api.context import Dispatcher
from tunery_api.openapi import complete_spec
from tunery_api.probes import Probes
from tunery_api.problems import register_problems
from tunery_api.public_url import at_public_url
from tunery_api.replica import Replica
from tunery_api.request_logging import log_requests
from tunery_api.routes import blobs, jobs, records, releases, service, stored, uploads
from tunery_api.threaded_app import ThreadedApp, receive_small_body
from tunery_api.threads import Threads
from tunery_api.webhooks.sender import WebhookSender
from tunery_storage.store import Store

_MAX_JSON_BYTES = 2**20


def create_app(
    store: Store,
    dispatcher: Dispatcher,
    webhook_sender: WebhookSender | None = None,
    is_private: bool = False,
    is_owner: OwnerCheck | None = None,
    replica: Replica | None = None,
    threads: Threads | None = None,
) -> APIFlask:
    """Only its own process can reach a private one, so that asks for no token.

    One that is served on a port needs `is_owner`, which says whom it answers with no tokens.
    """
    replica = replica or Replica(store.settings.limits)
    # No docs page: APIFlask's loads its scripts from a CDN.
    app = ThreadedApp(
        __name__,
        title="Tunery",
        version=VERSION,
        docs_path=None,
        static_folder="pages/static",
        template_folder="pages/templates",
    )
    app.config.update(
        OPENAPI_VERSION="3.1.0",
        AUTO_404_RESPONSE=False,
        AUTO_VALIDATION_ERROR_RESPONSE=False,
        MAX_CONTENT_LENGTH=_MAX_JSON_BYTES,  # `multipart` reads uploads past this limit.
    )
    app.extensions.update(
        {
            "tunery.store": store,
            "tunery.dispatcher": dispatcher,
            "tunery.is_private": is_private,
            "tunery.webhook_sender": webhook_sender,
            "tunery.replica": replica,
            "tunery.threads": threads or Threads(),
            "tunery.probes": Probes(),
        }
    )
    app.spec_processor(complete_spec)
    register_problems(app)
    log_requests(app, replica.request_times)
    guard_routes(app, store, is_private, is_owner)
    app.before_request(receive_small_body)
    for routes in (uploads, stored, jobs, releases, records, blobs, service, pages):
        app.register_blueprint(routes.blueprint)
    if store.settings.public_url and not is_private:
        app.wsgi_app = at_public_url(app.wsgi_app, store.settings.public_url)  # type: ignore[assignment, method-assign]
    return app
