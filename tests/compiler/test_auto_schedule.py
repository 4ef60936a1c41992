"""Workloads' plain definitions, and MetaSchedule's traces of them."""

import random
import typing

import pytest
from tvm.s_tir import meta_schedule

import tunery
from tests.compiling import HOST, Notebook, build, source_of
from tests.graphs import assert_matches_onnxruntime, small_cnn
from tests.tuning import SMALL
from tests.workloads import DECODER_TEMPLATES, FIXED_TEMPLATES, FLOAT_TEMPLATES, workload_for
from tunery.documents import Operator
from tunery_common import tvm_runtime
from tunery_compiler.importing import import_source
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.scheduled.auto_schedule import AutoScheduleTemplate
from tunery_compiler.measuring.kernel_bench import CheckedKernel
from tunery_compiler.measuring.trial_data import TrialData
from tunery_compiler.target import Target
from tunery_compiler.workloads import parse_workload
from tunery_compiler.workloads.epilogue import OPERATIONS, ROUNDINGS, Epilogue, Step


def sampled(template, seed=1):
    """A candidate, and the schedule that TVM's own search drew for it."""
    context = template.context(seed, meta_schedule.search_strategy.ReplayTrace())
    context.pre_tuning(1, 1, template.sketches())
    (drawn,) = context.generate_measure_candidates()
    return Candidate(template, template.knobs_of(drawn.sch)), drawn.sch


def assert_right(candidate):
    data, target = TrialData(candidate.template.workload), candidate.template.target
    tvm_runtime.use_threads(target.threads)
    CheckedKernel(candidate, data)
    assert data.arrays.outputs[0] == pytest.approx(data.expected[0], abs=5e-4)


@pytest.mark.parametrize("seed", range(1, 4))
@pytest.mark.parametrize("name", [template.name for template in FLOAT_TEMPLATES])
def test_a_trace_of_any_workload_replays_from_its_knobs_and_is_right(name, seed):
    workload = workload_for(name, random.Random(f"{name}{seed}"))
    target = Target(HOST.hardware, threads=1 + seed % 2)
    candidate, drawn = sampled(AutoScheduleTemplate(workload, target), seed)
    afresh = AutoScheduleTemplate(workload, target)

    assert afresh.admits(candidate.knobs)
    assert afresh.replay(candidate.knobs).mod.script() == drawn.mod.script()
    assert_right(candidate)


def test_rotary_embedding_can_be_scheduled():
    assert_right(sampled(AutoScheduleTemplate(workload_for("rotary", random.Random(0)), HOST))[0])


def test_every_step_of_an_epilogue_can_be_scheduled():
    steps, previous = [], "result"
    for name, operation in OPERATIONS.items():
        if name in ROUNDINGS:  # Only quantised workloads have them, and those are never scheduled.
            continue
        constants = (0.7, 2.0)[: operation.__code__.co_argcount - 2]
        steps.append(Step(operation=name, arguments=("result", *constants)))
        steps.append(Step(operation="add", arguments=(previous, f"step{len(steps) - 1}")))
        previous = f"step{len(steps) - 1}"
    workload = SMALL.workload.model_copy(update={"epilogue": Epilogue(steps=steps)})
    assert_right(sampled(AutoScheduleTemplate(workload, HOST))[0])


def test_every_workload_can_be_named_in_ops_and_read_from_its_record():
    names = [*(template.name for template in FLOAT_TEMPLATES), *DECODER_TEMPLATES, *FIXED_TEMPLATES]
    workloads = [workload_for(name, random.Random(0)) for name in names]
    assert {workload.operator for workload in workloads} == set(typing.get_args(Operator))
    assert [parse_workload(w.model_dump(mode="json")) for w in workloads] == workloads


def test_knobs_that_are_no_trace_are_not_admitted():
    template = SMALL.auto_schedule
    knobs = sampled(template)[0].knobs
    for name in knobs:
        for value in (-3, 2**31 - 1):
            assert not template.admits(knobs | {name: value}), (name, value)
        assert not template.admits({other: knobs[other] for other in knobs if other != name})
    assert not template.admits(knobs | {"more": 1})


@pytest.mark.parametrize("threads", [1, 2])
def test_an_artifact_is_built_from_stored_traces_the_same_each_time(threads, tmp_path):
    path, inputs = small_cnn(tmp_path / "m.onnx")
    tasks = import_source(source_of(path, inputs), Target(HOST.hardware, threads)).tasks
    fields = {"status": "ok", "seconds": 1.0, "tuner": "metaschedule"}
    notebook = Notebook(task.record(sampled(task.auto_schedule)[0], **fields) for task in tasks)

    first = build(path, inputs, tmp_path / "first", notebook, threads)
    second = build(path, inputs, tmp_path / "second", threads=threads, pin=first / "records.jsonl")

    assert (first / "records.jsonl").read_text().count('"template":"metaschedule"') == len(tasks)
    assert (first / "model.so").read_bytes() == (second / "model.so").read_bytes()
    assert_matches_onnxruntime(tunery.load(second).run(inputs), path, inputs)
