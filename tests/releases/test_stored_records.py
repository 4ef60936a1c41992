"""Each stored record keeps its key, and still names a kernel, whatever CPU runs the test."""

import contextlib
import json
import sqlite3
from collections import defaultdict
from itertools import zip_longest

from tests.releases.archives import FULL, only
from tests.releases.records import chosen, save_library
from tunery_compiler import RecordFile, extract_tasks, import_model


def trials_in(path):
    lines = map(json.loads, path.read_text().splitlines())
    return [line for line in lines if line.get("template", "plan") != "plan"]


def passed_over(model, trials, folder):
    """Those that a build would not apply, were each the only record of its workload and timed."""
    by_key, missed = defaultdict(list), []
    for trial in trials:
        by_key[trial["key"]].append(trial | {"status": "ok", "seconds": 1.0})
    for number, padded in enumerate(zip_longest(*by_key.values())):
        batch = list(filter(None, padded))
        (path := folder / f"batch{number}.jsonl").write_text("\n".join(map(json.dumps, batch)))
        choices = chosen(model, RecordFile(path))
        missed += [t for t in batch if choices[t["key"]] != [t["template"], t["knobs"], True]]
    return [(t["workload"]["operator"], t["template"], t["knobs"]) for t in missed]


def check_library(folder):
    for file, case in json.loads((folder / "cases.json").read_text()).items():
        model = import_model(folder / case["model"], **case["options"])
        trials = trials_in(folder / file)
        assert {task.key for task in extract_tasks(model)} == {t["key"] for t in trials}, file
        assert passed_over(model, trials, folder) == [], file
        # This shows that the plan keeps its key too, and that failed defaults stay avoided.
        choices = chosen(model, RecordFile(folder / file))
        for key, then in case["choices"].items():
            # Where all trials failed, a later release may have a kernel that has not.
            failed = [[t["template"], t["knobs"]] for t in trials if t["key"] == key]
            is_new_way_out = not then[2] and choices[key][:2] not in failed
            assert choices[key] == then or is_new_way_out, (file, key)


@only(FULL)
def test_records_of_every_template_and_kind_of_target_choose_the_same_kernels(saved):
    check_library(saved / "library")


def test_the_next_archives_records_can_be_written(tmp_path):
    save_library(tmp_path / "library", [("long_sums", {"target": "graviton"}, False)])
    check_library(tmp_path / "library")


def as_entry(target):
    """Of the targets file, for the hardware that a record names."""
    if "gpu" in target:
        fields = {"cpu": "x86-64-v2", "gpu": target["gpu"], "arch": target["arch"]}
    else:
        fields = {"cpu": target["level"], "l2_kib": target["l2_bytes"] // 1024}
    fields |= {"model": target["cpu"], "cores": target["threads"]}
    return "[targets.then]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in fields.items())


def test_the_records_of_real_trials_serve_their_model_on_their_hardware(saved, monkeypatch):
    with contextlib.closing(sqlite3.connect(saved / "tunery.db")) as database:
        ((files,),) = database.execute("SELECT files FROM models WHERE project = 'vision'")
    (sha256,) = (file["sha256"] for file in json.loads(files).values())
    path = (saved / "blobs" / sha256[:2] / sha256).rename(saved / "m.onnx")
    by_entry = defaultdict(list)
    for trial in trials_in(saved / "records.jsonl"):
        by_entry[as_entry(trial["target"]), trial["workload"].get("dtype", "float32")].append(trial)
    assert by_entry
    monkeypatch.setenv("TUNERY_TARGETS", str(saved / "targets.toml"))

    for (entry, precision), trials in by_entry.items():
        (saved / "targets.toml").write_text(entry)
        model = import_model(path, target="then", precision=precision)
        assert {trial["key"] for trial in trials} <= {task.key for task in extract_tasks(model)}
        assert passed_over(model, trials, saved) == []
