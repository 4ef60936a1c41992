import contextlib
import json
import pickle
import random

import pytest

from tests.encodings import every_encoding, saved
from tests.memory import peak_bytes
from tests.records import EFFORT, plan, record, subject
from tunery.errors import InputError
from tunery_common.record_files import as_line, as_text, check_entries, read_entries
from tunery_common.records import Swap

ENTRIES = [
    record(4, 2.0, device="böx\u2028").settled([EFFORT]),
    record(6, None, "timeout", timeout=30.0, error="It took\nlong."),
    subject("max_pool").settled([EFFORT]),
    plan([Swap(key="k", instead_of="a", use="b")]),
]
TEXT = as_text(ENTRIES)


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "f").write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_entries(tmp_path / "f", "my.jsonl"))

    return read


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.strip(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n" + TEXT.replace("\n", " \n\t\n\n"),
        TEXT.replace("\n{", "\n\ufeff{"),
        TEXT.replace(".0,", ",").replace(".0}", "}"),
        "".join(f"{json.dumps(json.loads(as_line(e)), sort_keys=True)}\n" for e in ENTRIES),
    ],
    ids=lambda _: "",
)
def test_files_as_tools_save_them(read, content):
    assert read(content) == ENTRIES


@every_encoding
def test_files_read_the_same_in_every_encoding_and_can_be_joined(read, encoding):
    assert read(saved(TEXT, encoding) * 2) == ENTRIES * 2
    assert read(saved("", encoding)) == []
    with pytest.raises(InputError, match="line 5: it is not JSON"):
        read(saved(TEXT + TEXT[:80], encoding))


def test_a_wide_file_that_ends_in_half_a_character_is_refused(read):
    with pytest.raises(InputError, match=r"'my\.jsonl' is not text"):
        read(TEXT.encode("utf-16")[:-1])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_large_file_is_read_in_little_memory(encoding, tmp_path):
    line = as_line(ENTRIES[0]).replace("\n", " " * 2**15 + "\n")
    (tmp_path / "f").write_bytes((line * 500).encode(encoding))

    def check():
        assert check_entries(tmp_path / "f") == 500

    assert peak_bytes(check) < 2**21


def changed(**fields):
    return json.dumps(record(4, 2.0).model_dump() | fields)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (TEXT[:80], "not JSON"),
        ("[" * 5000, "not JSON"),
        (b"\xff\x80", "not UTF-8"),
        ("x" * 2**21, "too long"),
        ("12", "no Tunery record"),
        ("{}", "no Tunery record"),
        (changed(format=2), "format is 2"),
        (changed(seconds=None), "seconds"),
        (changed(seconds=-1), "seconds"),
        (changed(seconds="1"), "seconds"),
        (changed(seconds=float("nan")), "seconds"),
        (changed(status="wrong"), "seconds"),
        (changed(status="fine"), "status"),
        (changed(knobs={"rows": "__import__('os')"}), "knobs.rows"),
        (changed(knobs={"rows": 2**40}), "knobs.rows"),
        (changed(template="../a b"), "template"),
        (changed(template="plan"), "whether it is a plan"),
        (changed(trace=[]), "trace"),
        (changed(workload={}), "workload.operator"),
        (changed(target={"cpu": "a\0", "threads": 1}), "target.cpu"),
        (changed(target={"cpu": "Some CPU", "threads": 2}), "key does not follow"),
        (changed(versions={"tvm": "2"}), "key does not follow"),
        (changed(workload={"operator": "conv", "rows": 10**400}), "number"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_a_bad_line_is_reported_by_number(read, line, words):
    content = b"\n" + TEXT.encode() + (line if isinstance(line, bytes) else line.encode()) + b"\n"
    with pytest.raises(InputError, match=f"'my.jsonl', line 6.*{words}"):
        read(content + TEXT.encode())


def test_several_bad_lines_are_listed_and_the_rest_counted(read):
    with pytest.raises(InputError, match=r"line 1: .*line 5: .*And 3 more lines"):
        read("no\n" * 8)


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (
            {
                "input": ["llvm", "conv2d_NCHWc.x86", [], {}],
                "config": {"index": 1, "entity": [["tile_ic", "sp", [-1, 3]]]},
                "result": [[0.001], 0, 1.0, 1.6e9],
                "version": 0.2,
            },
            "AutoTVM",
        ),
        (
            {"i": ["llvm", "topi_nn_conv2d", [], {}], "r": [[0.001], 0, 1.0, 1.5e9], "v": 0.1},
            "AutoTVM",
        ),
        ({"i": [['["abc"]', "llvm"], [[], []]], "r": [[0.001], 0, 1.0, 1], "v": "v0.6"}, "Ansor"),
        ([0, [[[], []], [0.001], {"kind": "llvm"}, []]], "MetaSchedule"),
        (["1234", "AAAA"], "MetaSchedule"),
    ],
)
def test_tvms_own_logs_are_recognised_and_refused_with_the_reason(read, line, kind):
    with pytest.raises(InputError, match=f"is an? {kind}.*cannot be used. They") as refusal:
        read(f"# Published logs start with comments.\n{json.dumps(line)}\n")
    assert refusal.value.code == "foreign_records"


def test_a_pickle_is_never_loaded(read, tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    with pytest.raises(InputError):
        read(pickle.dumps(Payload()))
    assert not (tmp_path / "ran").exists()


def test_any_damage_gives_a_clear_error_or_entries_that_can_be_written_again(read):
    draw, refused = random.Random(0), 0
    for _ in range(600):
        damaged = bytearray(TEXT.encode(draw.choice(["utf-8", "utf-8", "utf-16"])))
        start = draw.randrange(len(damaged))
        noise = draw.choice([draw.randbytes(2), b"null", b'"', b"\\ud800", b"1e999", b"[]", b""])
        damaged[start : start + draw.randrange(4)] = noise
        refused += 1
        with contextlib.suppress(InputError):
            entries, refused = read(bytes(damaged)), refused - 1
            assert read(as_text(entries)) == entries
    assert 300 < refused < 600
