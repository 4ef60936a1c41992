"""Every template at run-time sizes: one build, many sizes, and no access outside a tensor."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest

from tests.compiling import HOST
from tests.guards import outputs_within_guards
from tests.kernels import any_x86, hardware
from tests.long_sums import LONG_WORKLOADS, assert_close, awkward
from tests.non_finite import assert_same, planted
from tests.open_workloads import open_workload_for, some_sizes, symbol
from tests.workloads import FLOAT_TEMPLATES
from tunery_compiler.kernels.candidates import Candidate
from tunery_compiler.kernels.catalogue import templates_for
from tunery_compiler.kernels.cpu.concatenate import ConcatenateTemplate
from tunery_compiler.measuring.forked import CallFailed
from tunery_compiler.target import Target
from tunery_compiler.tir.program import splat
from tunery_compiler.workloads import Axis, Concatenate, Conv, Dense
from tunery_compiler.workloads.samples import sized

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def arrays_for(work, generator):
    def drawn(tensor, spread):
        return generator.standard_normal(tensor.shape, np.float32) * np.float32(spread)

    signature = work.signature
    return replace(
        signature.map(lambda tensor: drawn(tensor, 1)),
        inputs=tuple(map(drawn, signature.inputs, work.input_spreads)),
        constants=tuple(drawn(t, math.prod(t.shape[:-1]) ** -0.5) for t in signature.constants),
    )


def check(candidate, calls, folder):
    outputs = outputs_within_guards(candidate, calls, folder)
    for (arrays, sizes), both in zip(calls, outputs, strict=True):
        work = sized(candidate.template.workload, sizes)
        (expected,) = work.reference(arrays) if arrays.outputs[0].size else arrays.outputs
        for output in both:
            assert_same(output, expected)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("template", FLOAT_TEMPLATES, ids=lambda template: template.name)
def test_one_kernel_is_right_at_all_sizes(template, seed, tmp_path):
    draw, generator = random.Random(f"open{template.name}{seed}"), np.random.default_rng(seed)
    work = open_workload_for(template.name, draw)
    chosen = template(work, any_x86(draw, seed))
    assert template.accepts(work)
    calls = [(arrays_for(sized(work, sizes), generator), sizes) for sizes in some_sizes(work, draw)]
    for arrays, sizes in calls[1::3]:
        if arrays.inputs[0].size:
            first = planted(arrays.inputs[0], generator, 2)
            calls.append((replace(arrays, inputs=(first, *arrays.inputs[1:])), sizes))

    check(Candidate(chosen, draw.choice(chosen.settings)), calls, tmp_path)


@pytest.mark.parametrize("name", ["dense", "winograd_conv"])
def test_threads_that_outnumber_the_tiles_leave_them_alone(name, tmp_path):
    size, target = (
        symbol("size", 512),
        Target(hardware(HOST.hardware.level, cores=8, l2_bytes=2**10), 8),
    )
    x = Axis(size=size, kernel=3, before=1, after=1, outputs=size)
    work, wanted = {
        "dense": (Dense(rows=size, depth=768, columns=8), {"slices": 2}),
        "winograd_conv": (
            Conv(batch=1, y=Axis(size=3, kernel=3, outputs=1), x=x, channels=8, filters=8),
            {"outputs": 2},
        ),
    }[name]
    template = next(each for each in templates_for(work, target) if each.name == name)
    knobs = template.settings.nearest({"rows": 8, "block": 2} | wanted)
    generator = np.random.default_rng(0)
    calls = [(arrays_for(sized(work, [n]), generator), [n]) for n in (1, 9, 20)]

    check(Candidate(template, knobs), calls, tmp_path)


@pytest.mark.parametrize("name", ["long_layer_norm", "rms_norm", "softmax", "global_pool"])
def test_long_sums_do_not_drift_though_the_typical_ones_are_short(name, tmp_path):
    draw, size = random.Random(name), symbol("size", 8)
    changes = (
        {"x": Axis(size=size, kernel=size, outputs=1)} if "pool" in name else {"channels": size}
    )
    work = LONG_WORKLOADS[name].model_copy(update=changes)
    (template,), sizes = templates_for(work, any_x86(draw, 1)), [701 if "pool" in name else 300_001]
    fixed = sized(work, sizes)
    arrays = arrays_for(fixed, np.random.default_rng(0))
    calls = [(replace(arrays, inputs=(x,)), sizes) for x in awkward(fixed.input_shapes[0])]

    outputs = outputs_within_guards(
        Candidate(template, draw.choice(template.settings)), calls, tmp_path
    )

    for (given, _), (output, _) in zip(calls, outputs, strict=True):
        assert_close(output, fixed.compute(given.inputs[0].astype(float)))


@pytest.mark.parametrize("fault", ["before", "after", "written", "scratch"])
def test_the_guards_catch_one_element_too_many(fault, tmp_path):
    class Faulty(ConcatenateTemplate):
        def emit(self, program, buffers, knobs):
            size, output = buffers.output.size, buffers.output.memory
            source = program.scratch("spare", size) if fault == "scratch" else buffers.inputs[0]
            if fault == "written":
                output.store(size, splat(0, 1))
            output.store(0, source.load({"before": -1, "written": 0}.get(fault, size)))
            super().emit(program, replace(buffers, inputs=(output,)), knobs)

    work = Concatenate(rows=symbol("rows", 4), widths=[16])
    call = arrays_for(sized(work, [3]), np.random.default_rng(0)), [3]

    with pytest.raises(CallFailed, match="crashed"):
        check(Candidate(Faulty(work, HOST), {}), [call], tmp_path)
