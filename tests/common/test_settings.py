import subprocess
import sys
from pathlib import Path

import pytest

from tunery.errors import InputError
from tunery_common.settings import Settings, lock_dir, misspelt_settings, targets_file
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
    assert (settings.retention_s, settings.lease_s) == (30 * 86400, 30)
    assert (settings.limits.upload_bytes, settings.limits.tensor_bytes) == (2**31, 1_500_000)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("LEASE_S", "soon", "'soon' is no duration. Write it as 90s, 5m or 1h"),
        ("URL_LIFETIME_S", "8d", "it must be at most 604800"),
        ("ATTEMPTS", "1.5", "'1.5' is no whole number"),
        ("MAX_QUEUED_JOBS", "0", "it must be above 0"),
        ("MAX_REQUESTS_PER_S", "5m", "'5m' is no number"),
        ("MAX_TENSOR_BYTES", "[1]", "'[1]' is no size. Write it as 1000000, 500MB or 2GiB"),
        ("LOG_FORMAT", "xml", "'xml' is none of 'json', 'text'"),
        ("S3_ENDPOINT", "minio:9000", "it must start with http:// or https://"),
    ],
)
def test_a_refusal_holds_the_variable_and_the_cause_alone(name, value, cause, monkeypatch):
    monkeypatch.setenv(f"TUNERY_{name}", value)
    with pytest.raises(InputError) as refused:
        Settings.from_environment()
    error = refused.value
    assert (error.code, error.message) == ("invalid_setting", f"TUNERY_{name}: {cause}.")
    assert error.__suppress_context__ and not error.__cause__  # A traceback would show the value.


def test_the_embedded_parts_lie_in_the_home_and_values_are_taken_as_text(tmp_path, monkeypatch):
    home = tmp_path / "not UTF-8 \udcff" / "tunery"
    variables = {"HOME": " ", "BROKER_URL": "\t", "LOG_LEVEL": "DEBUG", "MAX_BUDGET_S": "2h"}
    variables |= {"READABLE_PATHS": "/opt/[a]::/opt/b", "DATABASE_URL": "postgres://me:hunter2@db"}
    monkeypatch.setenv("XDG_DATA_HOME", str(home.parent))
    for name, value in variables.items():
        monkeypatch.setenv(f"TUNERY_{name}", value)
    settings = Settings.from_environment()
    assert (settings.home, settings.storage_url) == (home, f"{home}/blobs")
    assert settings.broker_url == f"sqla+sqlite:///{home}/broker.db"
    assert settings.readable_paths == (Path("/opt/[a]"), Path("/opt/b"))
    assert (settings.log_level, settings.limits.budget_s) == ("debug", 7200)
    assert "hunter2" not in f"{settings} {settings!r}"


def test_no_other_variable_and_no_env_file_is_read(tmp_path, monkeypatch):
    expected = Settings.from_environment()
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("TUNERY_ATTEMPTS=9\nTUNERY_MAX_GRAPH_NODES=9\n")
    others = "attempts ATTEMPTS tunery_attempts TUNERY_attempts GRAPH_NODES TUNERY_GRAPH_NODES"
    for name in [*others.split(), "TUNERY_LIMITS", "TUNERY_TARGETS_FILE", "TUNERY_SCRATCH"]:
        monkeypatch.setenv(name, "9")
    settings = Settings.from_environment()
    assert (settings, settings.limits) == (expected, expected.limits)


def test_the_librarys_settings_do_not_depend_on_the_services(tmp_path, monkeypatch):
    variables = {"DATABASE_URL": "no url", "LOCK_DIR": str(tmp_path), "TARGETS": "t.toml"}
    for name, value in variables.items():
        monkeypatch.setenv(f"TUNERY_{name}", value)
    assert (lock_dir(), targets_file()) == (tmp_path, Path.cwd() / "t.toml")


@pytest.mark.parametrize(
    "modules",
    [
        "tunery_cli.main, tunery_cli.output_files, tunery.runtime.model, tunery_common.rpc.device",
        "tunery_formats.reader, tunery_worker.child",
    ],
    ids=["a board", "a job's helper processes"],
)
def test_what_has_no_settings_needs_no_library_for_them(modules):
    script = f"import sys; sys.modules['pydantic_settings'] = None; import {modules}"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_misspelt_setting_is_noticed_and_those_of_kubernetes_are_not(monkeypatch):
    for name in ("TUNERY_DATABSE_URL", "TUNERY_MAX_UPLOAD_BYTES", "TUNERY_SERVICE_HOST"):
        monkeypatch.setenv(name, "1")
    assert misspelt_settings() == {"TUNERY_DATABSE_URL": "TUNERY_DATABASE_URL"}
