"""Arithmetic on open sizes gives what it gives on numbers."""

import operator
import pickle
import random

import pytest

from tunery_compiler.workloads import Dense, dims, parse_workload
from tunery_compiler.workloads.dims import Symbol, named

A, B, C = (named(s) for s in (Symbol("a", 8), Symbol("b", 4, 1), Symbol("c", 5, 2, 9)))
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]


def drawn(draw, values, depth):
    """An open size, and its value by plain arithmetic."""
    if depth == 0:
        leaf = draw.choice([A, B, C, draw.randint(-3, 9)])
        return leaf, values.get(str(leaf), leaf)
    (size, number), (other, other_number) = (drawn(draw, values, depth - 1) for _ in range(2))
    if draw.random() < 0.35:
        divisor = draw.choice([2, 3, 4, 6, B, C, 2 * B, B * C + 1])
        return size // divisor, number // dims.evaluate(divisor, lambda s: values[s.name])
    on_sizes, on_numbers = draw.choice(OPERATIONS)
    return on_sizes(size, other), on_numbers(number, other_number)


def test_simplifying_keeps_the_value_and_the_bounds_hold():
    draw = random.Random(0)
    for _ in range(1500):
        values = {"a": draw.randint(0, 40), "b": draw.randint(1, 9), "c": draw.randint(2, 9)}
        size, number = drawn(draw, values, draw.randint(1, 3))
        assert dims.evaluate(size, lambda s, values=values: values[s.name]) == number, size
        assert dims.least(size) <= number <= dims.greatest(size), size


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (((A - 1) // 2 + 1 - 1) // 2 + 1, (A + 3) // 4),
        (A * B * 384 // (12 * A), 32 * B),
        ((A + 1) * (A + B) // (A + B), A + 1),
        (dims.broadcast(A, dims.minimum(A, 512)), A),
        (dims.broadcast(dims.broadcast(A, B), A), dims.broadcast(B, A)),
        (dims.minimum(C, 9), C),
    ],
)
def test_sizes_that_are_always_equal_have_one_spelling(one, other):
    assert one == other and str(one) == str(other)


def test_sizes_that_may_be_one_are_not_taken_for_each_other():
    assert dims.broadcast(A, B) not in (A, B)


def test_a_workload_with_open_sizes_survives_a_record_and_a_pipe():
    work = Dense(rows=dims.maximum((A - 3) // 2, 1) * A - 2 * A, depth=4, columns=8)
    assert parse_workload(work.model_dump(mode="json")) == work == pickle.loads(pickle.dumps(work))
    assert work.at(lambda _: 11) == Dense(rows=22, depth=4, columns=8)


@pytest.mark.parametrize("rows", [{"size": "a.b", "typical": {}}, {"size": "("}, "a", None])
def test_a_record_with_no_size_is_refused(rows):
    with pytest.raises(ValueError, match="is no size"):
        parse_workload({"operator": "dense", "rows": rows, "depth": 4, "columns": 8})
