"""Trial data for quantised workloads, whose outputs would otherwise all saturate."""

import math
from collections.abc import Sequence

import numpy as np

from tunery.arrays import Array
from tunery_compiler.workloads import BlockDense, Workload
from tunery_compiler.workloads.epilogue import (
    RESULT,
    ROUNDINGS,
    Epilogue,
    operand_name,
    step_name,
)
from tunery_compiler.workloads.rounding import (
    block_steps,
    on_block_levels,
    on_row_levels,
    row_steps,
)
from tunery_compiler.workloads.signature import fixed
from tunery_compiler.workloads.small_weights import MOST_IN_A_PAIR, have_small_sums

_SETTINGS = {"clip": (-0.5, 2), "round": (-101, 110), "quantise": (-101, 110, 127)}
_SPREAD = 40  # Of values that are about to be rounded.
_TIE = 5e-3  # So near a half, float32 may round either way.

_PAIRS_FOR_EACH_LARGE = 250  # As in a deep layer. Vectors of 16 lanes have room for so many.
_ROWS = 64  # Enough to show a step's spread.


def weights(workload: Workload, random: np.random.Generator) -> Array:
    """Over the whole range that the workload allows."""
    shape = fixed(workload.weight_shape or ())
    zeros = random.integers(0, 256, shape[-1]) if workload.dtypes.constants == "int16" else 128
    values = random.integers(0, 256, shape, np.int16) - zeros
    if workload.small_weights or workload.few_large_weights:
        values = values.clip(-MOST_IN_A_PAIR // 2, MOST_IN_A_PAIR // 2)
    if workload.few_large_weights:
        pairs = values.reshape(-1, 2, shape[-1])
        count = pairs.size // 2 // _PAIRS_FOR_EACH_LARGE
        rows, columns = (random.integers(size, size=count) for size in pairs.shape[::2])
        pairs[rows, :, columns] = random.choice([-128, 127], (count, 1))
    while workload.small_sums and not have_small_sums(values):
        values *= random.random(shape) < 0.5
    return values


def blocks(workload: BlockDense, random: np.random.Generator) -> Array:
    shape, levels = (workload.columns, workload.blocks), 2**workload.bits
    steps = random.integers(0, 256, (*shape, *workload.record["steps"].shape), np.uint8)
    scales = random.uniform(-4, 4, shape) / levels / math.sqrt(workload.depth)
    return workload.constant_of(steps, scales, random.uniform(0, levels, shape))


def keep_blocks_from_ties(random: np.random.Generator, rows: Array, size: int) -> None:
    offsets = block_steps(rows, size) * random.uniform(-0.1, 0.1, rows.shape)
    rows[...] = on_block_levels(rows, size) + offsets


def keep_from_ties(random: np.random.Generator, rows: Array, balance: Array) -> None:
    """Moves values that are rounded row by row close to their levels, so that all kernels agree."""
    balance[...] = random.uniform(0.5, 2, balance.shape)
    rows[...] = on_row_levels(rows) + row_steps(rows) * random.uniform(-0.1, 0.1, rows.shape)
    rows /= balance


def fit_operands(epilogue: Epilogue, result: Array, operands: Sequence[Array]) -> None:
    """Makes scales, bounds and zero points of them, by the first step that reads each."""
    unread = {operand_name(n): each for n, each in enumerate(operands) if each.dtype.kind == "f"}
    head, heads = _head(result), [_head(each) for each in operands]  # Views, which see the changes.
    spreads = _wanted_spreads(epilogue)
    for position, step in enumerate(epilogue.steps):
        first, *others = (unread.pop(str(name), None) for name in step.arguments)
        if step.operation in _SETTINGS:
            for operand, value in zip(others, _SETTINGS[step.operation], strict=True):
                if operand is not None:
                    operand.fill(value)
        elif step.operation in ("multiply", "divide") and others[0] is not None and first is None:
            values = _value(epilogue, str(step.arguments[0]), head, heads)
            factor = spreads.get(step_name(position), 1) / (np.sqrt(np.square(values).mean()) or 1)
            others[0] *= factor if step.operation == "multiply" else 1 / factor


def near_ties(epilogue: Epilogue, result: Array, operands: Sequence[Array]) -> Array:
    """The outputs that correct kernels may disagree on."""
    found = np.zeros((), bool)
    for step in epilogue.steps:
        if step.operation in ROUNDINGS:
            values = _value(epilogue, str(step.arguments[0]), result, operands)
            found = found | (np.abs(values - np.floor(values) - 0.5) < _TIE)
    return found


def _wanted_spreads(epilogue: Epilogue) -> dict[str | float, float]:
    """Of the steps that lead straight to a rounding. Others may lead to an activation."""
    spreads: dict[str | float, float] = {}
    for position, step in reversed(list(enumerate(epilogue.steps))):
        if step.operation in ROUNDINGS:
            spreads[step.arguments[0]] = _SPREAD
        elif step.operation in ("add", "subtract") and step_name(position) in spreads:
            spreads |= dict.fromkeys(step.arguments, _SPREAD)
    return spreads


def _value(epilogue: Epilogue, name: str, result: Array, operands: Sequence[Array]) -> Array:
    given = {RESULT: result} | {operand_name(n): each for n, each in enumerate(operands)}
    if name in given:
        return given[name].astype(np.float64)
    count = list(map(step_name, range(len(epilogue.steps)))).index(name) + 1
    return Epilogue(steps=epilogue.steps[:count]).on_arrays(result, operands)


def _head(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])[:_ROWS]
