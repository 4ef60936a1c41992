"""Records of every template for several targets, with no device: their times are made up."""

import json
import random

from tests.releases import models
from tunery_compiler import RecordFile, apply_history_best, extract_tasks, import_model
from tunery_compiler.tuning.records.history import ModelHistory
from tunery_compiler.tuning.tuners.metaschedule import Evolution

# A model, the options of its import, and whether it also gets MetaSchedule's traces.
CASES = [
    ("layers", {"target": "x86-64-v3", "threads": 1}, True),
    ("layers", {"target": "x86-64-v4", "threads": 4}, False),
    ("layers", {"target": "raspberry-pi-4", "threads": 2}, False),
    ("layers", {"target": "cuda-sm80", "precision": "float16"}, True),
    ("layers", {"target": "opencl"}, False),
    ("open_layers", {"target": "x86-64-v3", "threads": 2}, False),
    ("quantised_layers", {"target": "x86-64-v3", "threads": 1}, False),
    ("quantised_layers", {"target": "x86-64-v4-vnni", "threads": 2}, False),
    ("quantised_layers", {"target": "graviton3", "threads": 2}, False),
    ("narrow_layers", {"target": "x86-64-v4-bf16", "threads": 2}, False),
    ("narrow_weights", {"target": "x86-64-v3", "threads": 1}, False),
    ("long_sums", {"target": "x86-64-v3", "threads": 4}, True),
    ("long_sums", {"target": "cuda-sm80"}, True),
]
FAILURES = ("wrong", "crashed", "error", "timeout")


def sample(task):
    """The default, and of each template enough candidates to have every value of every knob."""
    seen, picked = set(), []
    shuffled = random.Random(task.key).sample(list(task.candidates), len(task.candidates))
    for candidate in (task.default, *shuffled):
        values = {(candidate.template.name, knob) for knob in (None, *candidate.knobs.items())}
        if not values <= seen:
            seen |= values
            picked.append(candidate)
    return picked


def traces(task):
    found = Evolution(0).round(task.auto_schedule, [], seed=1)[:2]
    return [type(task.default)(task.auto_schedule, knobs) for knobs in found]


def write_records(model, path, with_traces=False):
    """Workloads take turns to have a default that wins, is swapped in by the plan, or fails."""
    records, planned = RecordFile(path), {}
    for number, task in enumerate(extract_tasks(model)):
        default, *others = sample(task) + (traces(task) if with_traces else [])
        found = {"status": "ok", "seconds": 1e-6 if number % 3 == 0 else 1.0}
        if number % 3 == 2:
            status = FAILURES[number // 3 % len(FAILURES)]
            found = {"status": status, "error": "Its cause."}
            found |= {"timeout": 30.0} if status == "timeout" else {}
        else:
            planned[task.workload] = default
        records.add(task.record(default, "worker", tuner="xgb", **found))
        for place, candidate in enumerate(reversed(others), 2):
            tuner = "xgb" if candidate in task.candidates else "metaschedule"
            records.add(
                task.record(candidate, "worker", tuner=tuner, status="ok", seconds=place * 1e-6)
            )
    history = ModelHistory(model, records)
    records.add(history.plan_for(history.selection() | planned, seconds=1e-3, device="worker"))
    return records


def chosen(model, records):
    """For each workload's key: its template and its knobs, and whether a record names them."""
    choices = apply_history_best(model, records)
    by_key = {task.key: choices[task.workload] for task in extract_tasks(model)}
    return {
        key: [choice.candidate.template.name, dict(choice.candidate.knobs), bool(choice.record)]
        for key, choice in by_key.items()
    }


def save_library(folder, cases=CASES):
    """`cases.json` says for each records file how its model was imported, and what it chose."""
    folder.mkdir()
    saved = {}
    for name, options, with_traces in cases:
        path = getattr(models, name)(folder / f"{name}.onnx")
        model, file = import_model(path, **options), f"{name}-{options['target']}.jsonl"
        choices = chosen(model, write_records(model, folder / file, with_traces))
        saved[file] = {"model": path.name, "options": options, "choices": choices}
    (folder / "cases.json").write_text(json.dumps(saved, indent=1))
