"""The entry point for a WSGI server."""

from apiflask import APIFlask

from tunery_api.app import create_app
from tunery_api.collector import start_collecting
from tunery_api.dispatch import CeleryDispatcher
from tunery_api.peers import is_from_own_account
from tunery_api.webhooks.courier import Courier
from tunery_api.webhooks.endpoints import read_endpoints
from tunery_common.settings import Settings
from tunery_storage.store import Store


def application() -> APIFlask:
    store = Store(Settings.from_environment())
    courier = Courier(store.deliveries, read_endpoints(store.settings.webhooks))
    courier.start()
    start_collecting(store)
    return create_app(store, CeleryDispatcher(store), courier, is_owner=is_from_own_account)
