import pytest

from tests.compiling import HOST, Notebook, build, source_of
from tests.graphs import small_cnn
from tests.tuning import SMALL, SimulatedMachine
from tunery.errors import InputError
from tunery_common.record_files import as_text
from tunery_compiler.importing import import_source
from tunery_compiler.target import Target
from tunery_compiler.tuning.records.pins import pinned_store
from tunery_compiler.tuning.tasks import Task

REPRODUCIBLE = ("model.so", "model.params", "graph.json", "records.jsonl")


def timed(task, place=1, **changes):
    record = task.record(task.candidates[place], status="ok", seconds=1.0, tuner="xgb")
    return record.model_copy(update=changes)


def test_a_pin_repeats_records_defaults_and_the_defaults_that_were_ruled_out(tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")
    tasks = import_source(source_of(path, inputs), HOST).tasks
    failure = tasks[1].record(tasks[1].default, status="wrong", tuner="xgb")
    store = Notebook([timed(tasks[0]), failure])
    first = build(path, inputs, tmp_path / "first", store)
    for task in tasks:
        store.add(timed(task, place=-1, seconds=0.1))

    pinned = build(path, inputs, tmp_path / "pinned", store, pin=first / "records.jsonl")
    free = build(path, inputs, tmp_path / "free", store)

    for name in REPRODUCIBLE:
        assert (pinned / name).read_bytes() == (first / name).read_bytes()
    assert (free / "model.so").read_bytes() != (first / "model.so").read_bytes()


def elsewhere(threads=1, **changes):
    hardware = HOST.hardware.model_copy(update={"cores": 4, **changes})
    return timed(Task(SMALL.workload, Target(hardware, threads), 1))


@pytest.mark.parametrize(
    ("record", "words"),
    [
        (elsewhere(threads=2), "'threads' is 2, and this job's is 1"),
        (elsewhere(cpu="Other"), "'cpu' is Other"),
        (timed(SMALL, template_version=0), "no kernel dense@0"),
        (timed(SMALL, knobs={"rows": 99}), "no kernel dense@"),
        (timed(SimulatedMachine.task()), "workloads that this job lacks"),
    ],
)
def test_a_pin_that_cannot_be_followed_is_refused(record, words, tmp_path):
    (tmp_path / "pin").write_text(as_text([record]))
    with pytest.raises(InputError, match=words):
        pinned_store(tmp_path / "pin", [SMALL])
