"""Trials, records and tuners, for workloads with open sizes."""

import random

import pytest

from tests.compiling import HOST
from tests.graphs import Graph
from tests.open_models import Built
from tests.open_workloads import open_workload_for, symbol
from tests.workloads import FLOAT_TEMPLATES
from tunery.documents import TuningOptions
from tunery_common.record_files import as_line, read_entries
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.cpu.dense import DenseTemplate
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.measuring.kernel_bench import CheckedKernel, KernelBench
from tunery_compiler.tuning.tasks import Task
from tunery_compiler.tuning.tuners.tuner import tuner_for
from tunery_compiler.workloads import Axis, Conv, Dense, parse_workload
from tunery_compiler.workloads.samples import samples_of, sized

DENSE = Dense(rows=symbol("rows", 32), depth=16, columns=24)
SINGLE_CALLS = TuningOptions(min_repeat_ms=0)


def conv(typical, channels, kernel=3):
    y, x = (
        Axis(size=size, kernel=kernel, outputs=size - kernel + 1)
        for size in (symbol("height", typical), symbol("width", typical))
    )
    return Conv(batch=1, y=y, x=x, channels=channels, filters=channels)


@pytest.mark.parametrize(
    ("workload", "expected"),
    [
        (sized(DENSE, [32]), [((), 1)]),
        (DENSE, [((32,), 0.5), ((7,), 0.25), ((513,), 0.25)]),
        (conv(16, 2), [((16, 16), 0.5), ((7, 7), 0.25), ((61, 61), 0.25)]),
        (conv(128, 64), [((128, 128), 2 / 3), ((57, 57), 1 / 3)]),
        (conv(8, 2, kernel=7), [((8, 8), 2 / 3), ((19, 19), 1 / 3)]),
    ],
    ids=["fixed", "rows", "pixels", "large_already", "window_must_fit"],
)
def test_kernels_are_tried_at_the_typical_size_and_at_odd_ones_around_it(workload, expected):
    assert samples_of(workload) == expected


def test_a_kernel_that_is_right_only_at_the_typical_size_fails_its_trial():
    class Rigid(DenseTemplate):
        def emit(self, program, buffers, knobs):
            with program.when(buffers.sizes.workload.rows < 100):
                super().emit(program, buffers, knobs)

    with pytest.raises(CallFailed, match="wrong"):
        KernelBench(SINGLE_CALLS).check(
            Candidate(Rigid(DENSE, HOST), Task(DENSE, HOST, 1).default.knobs)
        )


def test_a_trials_seconds_weigh_all_sizes_on_the_typical_ones_scale(monkeypatch):
    first, second = Task(DENSE, HOST, 1).candidates[0], Task(DENSE, HOST, 1).candidates[1]
    bench, kernels = KernelBench(SINGLE_CALLS), []

    def time_once(kernel, data, _):
        """The second takes half as long at the typical size, and 16 times at the small one."""
        kernels.append(kernel)
        (rows,) = data.sample.sizes
        return rows * (1 if kernel is kernels[0] else {32: 0.5, 7: 16}.get(rows, 1))

    monkeypatch.setattr(CheckedKernel, "time_once", time_once)

    assert bench.seconds(first) == 32
    assert bench.beside(second, first, 32) == pytest.approx(32 * 0.5**0.5 * 16**0.25)


@pytest.mark.parametrize("template", FLOAT_TEMPLATES, ids=lambda template: template.name)
def test_a_record_names_its_candidate_again_in_another_job(template, tmp_path):
    work = open_workload_for(template.name, random.Random(template.name))
    task = Task(work, HOST, calls=1)
    record = task.record(task.default, status="ok", seconds=1.0, tuner="xgb")
    (tmp_path / "records").write_text(as_line(record))
    (stored,) = read_entries(tmp_path / "records")

    later = Task(parse_workload(stored.workload), HOST, calls=1)

    assert later.key == task.key and later.candidate_of(stored).id == task.default.id
    assert later.default.features() == task.default.features()


def test_a_typical_size_is_not_rounded_to_less_than_a_window(tmp_path):
    graph = Graph()
    y = graph.Conv(graph.input("x", [1, 2, 11], declared=[1, 2, "width"]), graph.weights(4, 2, 11))
    Built(graph, [y], tmp_path).check(x=(1, 2, 13))


def test_labels_and_operations_are_those_of_the_typical_size():
    assert DENSE.label == "dense ~32\N{MULTIPLICATION SIGN}16 by 16\N{MULTIPLICATION SIGN}24"
    assert DENSE.operations == 2 * 32 * 16 * 24


def test_metaschedule_leaves_them_to_the_default_tuner():
    assert [tuner_for(DENSE, name) for name in ("metaschedule", "ga")] == ["xgb", "ga"]
    assert tuner_for(sized(DENSE, [32]), "metaschedule") == "metaschedule"
