"""The entry point for a WSGI server: `gunicorn 'tunery_api.wsgi:application()'`."""

from apiflask import APIFlask

from tunery.settings import Settings
from tunery_api.app import create_app
from tunery_api.dispatch import CeleryDispatcher
from tunery_api.webhooks.courier import Courier
from tunery_api.webhooks.endpoints import read_endpoints
from tunery_storage.store import Store


def application() -> APIFlask:
    store = Store(Settings.from_environment())
    courier = Courier(store.deliveries, read_endpoints(store.settings.webhooks))
    courier.start()
    return create_app(store, CeleryDispatcher(store), courier)
