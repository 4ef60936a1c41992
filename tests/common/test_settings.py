import pytest

from tunery.errors import InputError
from tunery_common.settings import Settings, misspelt_settings
from tunery_storage.store import Store


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TUNERY_LEASE_S", "soon"),
        ("TUNERY_BUILD_TIMEOUT_S", "-1"),
        ("TUNERY_URL_LIFETIME_S", "nan"),
        ("TUNERY_STORAGE_URL", "ftp://somewhere"),
        ("TUNERY_DATABASE_URL", "no url"),
        ("TUNERY_HOME", "/dev/null/home"),
        ("TUNERY_URL_LIFETIME_S", "8d"),
        ("TUNERY_ATTEMPTS", "1.5"),
        ("TUNERY_MAX_UPLOAD_BYTES", "0"),
        ("TUNERY_MAX_TENSOR_BYTES", "2 gallons"),
        ("TUNERY_LOG_FORMAT", "xml"),
        ("TUNERY_STORAGE_URL", "s3://"),
        ("TUNERY_S3_ENDPOINT", "minio:9000"),
        ("TUNERY_S3_PUBLIC_ENDPOINT", "https://"),
        ("TUNERY_DATABASE_URL", "sqlite:///:memory:"),
        ("TUNERY_DATABASE_URL", "mysql://me:hunter2@db/tunery"),
        ("TUNERY_DATABASE_URL", "postgresql://me:hunter2/@db/tunery"),
        ("TUNERY_BROKER_URL", "redis://:hunter2@queue:port"),
        ("TUNERY_BROKER_URL", "me:hunter2@queue"),
    ],
)
def test_a_bad_setting_is_named_without_its_password(name, value, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path))
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=name) as refused:
        Store(Settings.from_environment())
    assert "hunter2" not in str(refused.value)


def test_amounts_take_units_and_an_empty_variable_is_unset(monkeypatch):
    variables = {"RETENTION_S": "30d", "MAX_UPLOAD_BYTES": " 2GiB", "LEASE_S": ""}
    for name, value in (variables | {"MAX_TENSOR_BYTES": "1.5 MB"}).items():
        monkeypatch.setenv(f"TUNERY_{name}", value)
    settings = Settings.from_environment()
    assert (settings.retention_s, settings.lease_s) == (30 * 86400, Settings.lease_s)
    assert (settings.limits.upload_bytes, settings.limits.tensor_bytes) == (2**31, 1_500_000)


def test_a_misspelt_setting_is_noticed_and_those_of_kubernetes_are_not(monkeypatch):
    for name in ("TUNERY_DATABSE_URL", "TUNERY_MAX_UPLOAD_BYTES", "TUNERY_SERVICE_HOST"):
        monkeypatch.setenv(name, "1")
    assert misspelt_settings() == {"TUNERY_DATABSE_URL": "TUNERY_DATABASE_URL"}
