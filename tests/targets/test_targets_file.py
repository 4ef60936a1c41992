import re

import pytest
import tvm

from tests.commands import tunery_command
from tests.documents import example
from tunery import InputError
from tunery_common.cpus import EXTENSIONS, LEVELS, extensions_of
from tunery_common.targets import read_targets

# Linux's names for the features that LLVM calls otherwise.
LLVM_NAMES = {
    "abm": "lzcnt",
    "asimd": "neon",
    "asimddp": "dotprod",
    "asimdhp": "fullfp16",
    "asimdrdm": "rdm",
    "atomics": "lse",
    "bmi1": "bmi",
    "crc32": "crc",
    "fp": "fp-armv8",
    "fphp": "fullfp16",
    "lahf_lm": "sahf",
    "lrcpc": "rcpc",
    "pni": "sse3",
    "sse4_1": "sse4.1",
    "sse4_2": "sse4.2",
}
UNLISTED_ALIASES = {"apple-m1": "apple-a14", "apple-m2": "apple-a15", "apple-m3": "apple-a16"}


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "targets.toml").write_text(text, encoding)
        return read_targets(tmp_path / "targets.toml")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_manuals_file_adds_to_the_presets_and_changes_one(read, encoding):
    text = example("targets.md#the-targets-file")
    presets, targets = read_targets(None), read(text.replace("\n", "\r\n"), encoding)

    assert targets.keys() - presets.keys() == {"pixel-8", "edge-box"}
    pi, preset = targets["raspberry-pi-4"], presets["raspberry-pi-4"]
    assert pi.has_device and not preset.has_device and pi.setup.devices.key == "raspberry-pi-4"
    assert pi.hardware.identity(4) == preset.hardware.identity(4)
    assert targets["pixel-8"].hardware.triple == "aarch64-linux-android"


def test_other_hardware_does_not_share_a_presets_records(read):
    targets = read('[targets.other]\npreset = "raspberry-pi-4"\ncpu = "cortex-a57"')
    assert targets["other"].hardware.identity(1) != targets["raspberry-pi-4"].hardware.identity(1)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('[targets.a]\ncpu = "cortex-a722"', "no CPU 'cortex-a722'. The nearest are 'cortex-a72"),
        ('[targets.a]\npreset = "raspberry"', "no preset 'raspberry'"),
        ("[targets.a]\ncores = 2", "cpu"),
        ('[targets.graviton]\ntraker = "x"', "traker"),
        ('[targets.graviton]\ncores = "4"', "cores"),
        ('[targets.graviton]\ntracker = "http://x:1"', "HOST:PORT"),
        ('[targets.graviton]\nkey = "k"', "a key needs a tracker"),
        ('[targets.graviton]\ngpu = "cuda"\ncores = 1', "needs an arch"),
        ('[targets.cuda-sm80]\narch = "80"', "arch"),
        ('[targets.host]\ncpu = "znver3"', "workers' own"),
        ('[targets."a b"]\ncpu = "znver3"', "a name is"),
        ('[graviton]\ncpu = "znver3"', "only [targets.NAME]"),
        ("[targets]\na = 1", "must be a table"),
        ("targets:\n  a: 1", "not TOML"),
    ],
)
def test_a_fault_in_the_file_is_named(read, text, words):
    with pytest.raises(InputError, match=rf"targets\.toml.*{re.escape(words)}"):
        read(text)


@pytest.mark.parametrize(
    ("command", "entry"),
    [
        (["serve", "--port=0"], 'cpu = "z80"'),
        (["serve", "--port=0"], 'linker = "z80"'),
        (["worker"], 'linker = ["z80", "-v"]'),
    ],
)
def test_a_faulty_file_stops_the_start(tmp_path, command, entry):
    (file := tmp_path / "targets.toml").write_text(f"[targets.graviton]\n{entry}")
    done = tunery_command(tmp_path / "home", *command, TUNERY_TARGETS=str(file))
    assert done.returncode == 2 and "'z80'" in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize("name", LEVELS)
def test_llvm_knows_every_cpu_and_each_has_its_levels_features(name):
    level = LEVELS[name]
    target = {"kind": "llvm", "mtriple": f"{level.machine}-linux-gnu"}
    known = set(tvm.target.codegen.llvm_get_cpu_archlist(tvm.target.Target(target)))
    needed = {LLVM_NAMES.get(flag, flag) for flag in level.features}
    for cpu in (UNLISTED_ALIASES.get(cpu, cpu) for cpu in level.cpus.split()):
        assert cpu in known
        found = tvm.target.codegen.llvm_get_cpu_features(tvm.target.Target(target | {"mcpu": cpu}))
        assert needed <= set(found), cpu


@pytest.mark.parametrize("name", EXTENSIONS)
def test_the_cpus_with_an_extension_are_those_that_llvm_knows_to_have_it(name):
    extension = EXTENSIONS[name]
    for level in map(LEVELS.get, extension.levels.split()):
        target = {"kind": "llvm", "mtriple": f"{level.machine}-linux-gnu"}
        for cpu in level.cpus.split():
            described = tvm.target.Target(target | {"mcpu": UNLISTED_ALIASES.get(cpu, cpu)})
            has_it = extension.llvm in tvm.target.codegen.llvm_get_cpu_features(described)
            assert has_it == (name in extensions_of(cpu)), cpu
