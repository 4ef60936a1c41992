"""Calls the API in the test's own process."""

from tunery_api.app import create_app
from tunery_api.dispatch import CeleryDispatcher


def client_of(store, project=None, role="writer"):
    """With a project, it has a new token."""
    api = create_app(store, CeleryDispatcher(store)).test_client()
    if project:
        api.environ_base["HTTP_AUTHORIZATION"] = f"Bearer {store.tokens.create(project, role)[1]}"
    return api


def upload(api, path, name=None):
    with path.open("rb") as file:
        return api.post("/v1/models", data={"file": (file, name or path.name)})


def assert_problem(response, status, code, words=""):
    assert (response.status_code, response.json["code"]) == (status, code)
    assert response.content_type == "application/problem+json"
    assert response.json["status"] == status and words in response.json["detail"]
