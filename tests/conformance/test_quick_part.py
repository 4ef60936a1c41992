"""A part of ONNX's node tests, with every operator in it. `make conformance` runs them all."""

import contextlib
import os

import numpy as np
import pytest

import tunery
from tests.conformance import variations
from tests.conformance.folding import assert_folds_to
from tests.conformance.node_tests import KNOWN, PASSED, REFUSED, node_tests
from tunery_compiler.graph.evaluation import PLAIN, PLAIN_ON_INTEGERS

SHARES = 8  # Each is a test. ONNX takes long to list its own, so that is not done on import.
STRIDE = int(os.environ.get("NODE_TEST_STRIDE", 48))
# These take from a tensor's shape what cannot be left to run time.
NEED_SIZES = {"CausalConvWithState", "ConstantOfShape", "GatherND", "ScatterND"}


def chosen(share, stride):
    """The last test of each operator, and some of all the others."""
    tests = [test for test in node_tests().values() if test.known_verdict == PASSED]
    picked = [
        *{test.operator: test for test in tests}.values(),
        *(tests[::stride] if stride else ()),
    ]
    return list({test.name: test for test in picked}.values())[share::SHARES]


def failures(tests):
    assert tests
    outcomes = {test.name: test.outcome() for test in tests}
    return {name: outcome for name, outcome in outcomes.items() if outcome[0] != PASSED}


@pytest.mark.parametrize("share", range(SHARES))
def test_with_hostile_inputs_and_its_own_and_folding_gives_the_same(share, tmp_path):
    random = np.random.default_rng(share)
    for test in chosen(share, STRIDE):
        model, runs = test.compile(tmp_path), []
        for inputs in (variations.hostile(test, random) for _ in range(10)):
            with contextlib.suppress(tunery.InputError):
                runs.append((inputs, model.run(inputs)))
        runs.append((test.inputs, model.run(test.inputs)))
        assert test.mismatch(runs[-1][1]) is None, test.name
        # The others are folded by the code that runs them, which is slower and needs less proof.
        is_plain = test.operator in PLAIN | PLAIN_ON_INTEGERS
        for inputs, outputs in runs if is_plain else runs[:1]:
            assert_folds_to(outputs, test, inputs, tmp_path)


@pytest.mark.parametrize("share", range(SHARES))
def test_with_constant_settings_and_folded(share):
    tests = [test for test in chosen(share, STRIDE * 2) if len(test.inputs) > 1]
    assert failures(list(map(variations.with_constants, tests))) == {}
    assert failures(list(map(variations.folded, tests))) == {}


@pytest.mark.parametrize("share", range(SHARES))
def test_with_sizes_that_only_a_run_shows(share):
    tests = chosen(share, STRIDE if STRIDE == 1 else 0)
    fitting = [test for test in tests if test.operator and test.operator not in NEED_SIZES]
    assert failures(list(map(variations.with_open_sizes, fitting))) == {}


def test_what_is_refused_is_refused_by_name():
    tests = [test for test in node_tests().values() if test.known_verdict == REFUSED]
    for test in tests:
        verdict, reason = test.outcome()
        names = (
            [test.operator, "#"]
            if test.has_plain_types
            else map(repr, [*test.inputs, *test.expected])
        )
        assert verdict == REFUSED and any(name and name in reason for name in names), test.name
    assert KNOWN.keys() <= node_tests().keys()
