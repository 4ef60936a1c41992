"""The application of one process that serves a port."""

from apiflask import APIFlask

from tunery_api.app import create_app
from tunery_api.collector import start_collecting
from tunery_api.dispatch import CeleryDispatcher
from tunery_api.peers import is_from_own_account
from tunery_api.replica import Replica
from tunery_api.threads import Threads
from tunery_api.webhooks.endpoints import read_endpoints
from tunery_api.webhooks.sender import WebhookSender
from tunery_common.settings import Settings
from tunery_storage.store import Store


def application(settings: Settings, replica: Replica, threads: Threads) -> APIFlask:
    store = Store(settings, replica.processes)
    webhook_sender = WebhookSender(store.deliveries, read_endpoints(settings.webhooks))
    webhook_sender.start()
    start_collecting(store)
    return create_app(
        store,
        CeleryDispatcher(store),
        webhook_sender,
        is_owner=is_from_own_account,
        replica=replica,
        threads=threads,
    )
