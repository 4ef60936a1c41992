import pytest

from tunery.errors import InputError
from tunery.settings import Settings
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
    ],
)
def test_a_bad_setting_is_named(name, value, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNERY_HOME", str(tmp_path))
    monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=name):
        Store(Settings.from_environment())
