import pytest

from tests.encodings import every_encoding, saved
from tunery.errors import InputError
from tunery_common.toml_files import read_tables

TEXT = '# Büro\r\n[things.one]\r\nname = "Größe 𝄞"\r\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "f.toml").write_bytes(content)
        return read_tables("TUNERY_THINGS", tmp_path / "f.toml", "things")

    return read


@every_encoding
def test_a_file_reads_the_same_in_every_encoding(read, encoding):
    assert read(saved(TEXT, encoding)) == {"one": {"name": "Größe 𝄞"}}


@every_encoding
def test_an_empty_file_has_no_entries(read, encoding):
    assert read(saved("", encoding)) == {}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (TEXT.encode("cp1252", "ignore"), "it is not UTF-8 text"),
        (TEXT.encode("utf-16")[:-1], "it is not UTF-8 text"),
        (f"{TEXT}name".encode("utf-16"), "it is not TOML"),
        (f"{TEXT}= 1".encode("utf-8-sig"), "it is not TOML.*line 4"),
    ],
    ids=["Windows-1252", "half a character", "cut off", "no key"],
)
def test_damage_is_named_with_the_setting_and_the_file(read, content, words):
    with pytest.raises(InputError, match=rf"TUNERY_THINGS \(.*f\.toml\): {words}") as refusal:
        read(content)
    assert refusal.value.code == "invalid_setting"
