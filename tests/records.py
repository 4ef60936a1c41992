"""Made-up records, for tests that need no compiler."""

from tunery_common.records import Effort, Entry, Record, workload_key

EFFORT = Effort(budget_s=60, trials=None, early_stopping=15, templates=("t@1",))


def subject(operator="conv", cpu="Some CPU", threads=1, **fields):
    parts = {
        "workload": {"operator": operator, "low": 0.0, **fields},
        "target": {"cpu": cpu, "threads": threads},
        "versions": {"tvm": "1"},
    }
    return Entry(key=workload_key(**parts), **parts)


def record(rows, seconds, status="ok", about=None, **changes):
    fields = {"template": "t", "template_version": 1, "tuner": "xgb", "device": "d"} | changes
    return Record(
        **dict(about or subject()), knobs={"rows": rows}, status=status, seconds=seconds, **fields
    )


def plan(swaps, seconds=1.0):
    about = subject().model_copy(update={"key": "plan-" + "0" * 64, "workload": {}})
    return record(0, seconds, about=about, template="plan", swaps=swaps)
