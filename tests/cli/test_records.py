"""Records on their way from one home to another, and into pinned jobs."""

import json
import subprocess

import pytest

from benchmarks.service import environment_for
from tests.commands import TUNERY, tunery_command
from tests.graphs import SMALL_CNN_KERNELS, small_cnn

REPRODUCIBLE = ("model.so", "model.params", "graph.json")
OPTIONS = [
    *("--trials=5", "--tuner=random", "--seed=3", "--early-stopping=4", "--timeout=1m"),
    *("--number=2", "--repeat=2", "--min-repeat-ms=1", "--disable-cpu-cache-flush"),
]


def run(home, *arguments):
    done = tunery_command(home, *arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compiled(home, model, folder, *options):
    job = json.loads(run(home, "compile", model, "-o", folder, "--json", *options))
    return job, [(folder / name).read_bytes() for name in REPRODUCIBLE]


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with a model, the home that tuned it and its artifact; and the artifact's bytes."""
    folder = tmp_path_factory.mktemp("first")
    model, _ = small_cnn(folder / "m.onnx")
    return folder, compiled(folder / "home", model, folder / "out", *OPTIONS)[1]


def test_an_import_spares_all_trials_and_a_better_record_builds_again(first, tmp_path):
    (folder, files), home = first, tmp_path / "home"
    job_options = (home, folder / "m.onnx", tmp_path / "out", *OPTIONS)
    run(folder / "home", "records", "export", "--best", "-o", tmp_path / "best.jsonl")
    run(home, "records", "import", tmp_path / "best.jsonl")

    job, same = compiled(*job_options)
    assert (job["tuning"]["trials"], job["tuning"]["reused"], same) == (0, SMALL_CNN_KERNELS, files)

    lines = run(folder / "home", "records", "export", "--operator=conv").splitlines()
    applied = [json.loads(line)["knobs"] for line in (folder / "out/records.jsonl").open()]
    other = next(r for r in map(json.loads, lines) if "knobs" in r and r["knobs"] not in applied)
    better = json.dumps(other | {"seconds": 1e-9})
    command = [TUNERY, "records", "import", "-"]
    subprocess.run(command, input=better, text=True, env=environment_for(home), check=True)
    run(home, "records", "prune", "--operator=plan", "--keep=0")

    job, changed = compiled(*job_options)
    assert (job["cache"], job["tuning"]["trials"]) == ("miss", 0) and changed[0] != files[0]
    assert json.loads(run(home, "records", "prune", "--json"))["kept"] > 0
    assert compiled(*job_options)[0]["cache"] == "hit"


def test_a_pinned_job_gives_the_same_bytes_in_another_home_and_stores_nothing(first, tmp_path):
    (folder, files), home = first, tmp_path / "home"
    job_options = (home, folder / "m.onnx", tmp_path / "out", "--pin", folder / "out/records.jsonl")

    job, same = compiled(*job_options)

    assert (job["tuning"]["trials"], same) == (0, files)
    again = compiled(*job_options)[0]
    assert (again["cache"], again["tuning"]) == ("hit", job["tuning"])
    assert json.loads(run(home, "records", "list", "--json")) == []


def test_the_list_shows_each_workload(first):
    table = run(first[0] / "home", "records", "list", "--operator=conv").splitlines()
    assert len(table) == 3 and all("conv" in row and "yes" in row for row in table[1:])


def test_a_bad_file_exits_with_2_and_nothing_is_imported(first, tmp_path):
    (folder, _), home, bad = first, tmp_path / "home", tmp_path / "bad.jsonl"
    good = folder / "out/records.jsonl"
    bad.write_text(good.read_text().splitlines()[0] + "\n\n{oops\n")

    for arguments in (
        ["records", "import", good, bad],
        ["compile", folder / "m.onnx", "-o", tmp_path / "out", "--pin", bad],
    ):
        done = tunery_command(home, *arguments)
        assert done.returncode == 2 and "'bad.jsonl', line 3" in done.stderr
    assert run(home, "records", "export") == ""
