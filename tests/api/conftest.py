import pytest

from tests.api.calls import client_of


@pytest.fixture
def api(store):
    return client_of(store)
