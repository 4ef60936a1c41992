"""The runtime's C, with every race, stray access and leak reported. `driver.c` has the checks."""

import json
import random
import re
import subprocess
from pathlib import Path

import pytest

from tunery.native.binding import LOADED_FILES
from tunery.native.library import SOURCES

SANITIZERS = ["address,undefined", "thread"]
INVALID_ARTIFACT, INCOMPATIBLE_ARTIFACT = "1", "2"


@pytest.fixture(scope="module")
def drive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drivers")
    sources = [Path(__file__).with_name("driver.c"), *SOURCES.glob("*.c")]
    for name in SANITIZERS:
        options = ["-std=gnu2x", "-D_GNU_SOURCE", "-g", f"-I{SOURCES}", "-pthread"]
        options += [f"-fsanitize={name}", "-fno-sanitize-recover=all"]
        subprocess.run(["gcc", *options, *sources, "-ldl", "-o", folder / name], check=True)

    # Sanitizers can fail at the addresses that newer kernels choose. A container may forbid this.
    unrandomised = ["setarch", "--addr-no-randomize"]
    prefix = [] if subprocess.call([*unrandomised, "true"]) else unrandomised

    def run(sanitizer, *arguments):
        command = [*prefix, folder / sanitizer, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0 and done.stdout.endswith("ok\n"), done.stderr
        return done.stdout.split()[:-1]

    return run


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_each_task_runs_once_and_a_stalled_worker_holds_up_only_its_own(drive, sanitizer):
    assert drive(sanitizer, "loops") == []


@pytest.mark.parametrize("sanitizer", SANITIZERS)
def test_threads_call_one_model_and_stop_when_they_are_told(drive, sanitizer, looping):
    assert drive(sanitizer, "calls", looping[2][2]) == []


def test_a_damaged_artifact_is_refused_or_loads_and_nothing_leaks(drive, looping, tmp_path):
    """The C interface checks no digests, so its readers see the damage."""
    artifact, draw = looping[2][1], random.Random(0)
    whole = {name: (artifact / name).read_bytes() for name in LOADED_FILES}

    def folder_with(name, content):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        for each in set(whole) - {name}:
            (folder / each).symlink_to(artifact / each)
        (folder / name).write_bytes(content)
        return folder

    cut = [folder_with(n, whole[n][: draw.randrange(len(whole[n]))]) for n in LOADED_FILES * 10]
    assert set(drive(SANITIZERS[0], "loads", *cut)) == {INVALID_ARTIFACT}

    changed = []
    for name in ("manifest.json", "graph.json") * 100:
        value = draw.choice([*re.finditer(rb'(?<=: )(".*?"|\w+)|[][{},]', whole[name])])
        other = draw.choice([b"null", b"-1", b"{}", b"[]", b'"\\ud800"', b'"\\', b"9" * 30, b""])
        text = whole[name]
        changed.append(folder_with(name, text[: value.start()] + other + text[value.end() :]))
    for place in range(0, 200, 2):
        content = bytearray(whole["model.params"])
        content[place] = draw.choice([1, 127, 255])
        changed.append(folder_with("model.params", content))
    statuses = set(drive(SANITIZERS[0], "loads", *changed))
    assert statuses - {INCOMPATIBLE_ARTIFACT} == {"0", INVALID_ARTIFACT}

    escaped = json.dumps(json.loads(whole["manifest.json"]) | {"warnings": ["é😀\0\n"]})
    assert drive(SANITIZERS[0], "loads", folder_with("manifest.json", escaped.encode())) == ["0"]
