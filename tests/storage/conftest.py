import pytest


@pytest.fixture
def store(open_store, database_settings):
    """The whole suite runs on both databases."""
    return open_store(**database_settings)
