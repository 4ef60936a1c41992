import pytest

from tunery_common.processes import helper_environment
from tunery_common.redaction import Redactor, redacted


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://me:{}@db/tunery",
        "postgresql://me:a@{}@db/tunery",
        "redis://:{}@queue:6379/0",
        "host=db password={} user=me",
        "GET /v1/blobs/a/b?expires=1&signature={}",
        "https://s3/b/k?X-Amz-Credential={0}&X-Amz-Security-Token={0}&X-Amz-Signature={0}",
        "Authorization: Bearer tnr_{}",
    ],
)
def test_a_secret_is_known_by_its_form_and_nothing_else_is_lost(form):
    shown = form.replace("a@", "").format("[hidden]")
    assert redacted(f"Failed at {form.format('s3-cr_et')} twice") == f"Failed at {shown} twice"


def test_the_secrets_of_the_environment_are_known_wherever_they_stand(monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "a-long-session")
    monkeypatch.setenv("TUNERY_BROKER_URL", "redis://:open%2Fsesame@queue")
    monkeypatch.setenv("USE_AUTH", "true")
    text = "true: a-long-session, open/sesame, open%2Fsesame"
    assert Redactor()(text) == "true: [hidden], [hidden], [hidden]"


def test_a_helper_gets_the_tools_variables_and_no_secret(monkeypatch):
    harmless = {"CUDA_VISIBLE_DEVICES": "1", "LD_LIBRARY_PATH": "/opt", "MONKEY": "a://b:1/c"}
    secret = {"TUNERY_TOKEN": "a", "PGHOST": "a", "HF_TOKEN": "a", "HTTPS_PROXY": "http://a:b@c"}
    for name, value in (harmless | secret).items():
        monkeypatch.setenv(name, value)
    assert helper_environment().keys() & (harmless | secret).keys() == harmless.keys()
