"""Measures how far a model's own rounding leaves its outputs uncertain.

A sum that nearly cancels keeps the error of its terms. A value that lies halfway between two
quantisation steps is rounded either way by correct runtimes, and moves many later ones. Both show
when ONNX Runtime runs the model with noise about as large as rounding errors are.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tunery.arrays import Array
from tunery_compiler.verification import editing
from tunery_compiler.verification.comparison import Rounding, Spread
from tunery_compiler.verification.noise import FINE, Flow
from tunery_compiler.verification.reference import Case
from tunery_compiler.verification.reference_model import load_typed

_DRAWS, _MOST_DRAWS = 8, 128
_QUANTISED_TYPES = ("int8", "uint8", "int16", "uint16", "int32")


def rounding_of(case: Case, in_float16: bool, runs: int = _DRAWS) -> Rounding:
    """`in_float16` if the artifact keeps in float16 what the model has in float32."""
    rounding = Rounding(frozenset(case.expected if in_float16 else ()))
    with contextlib.suppress(Exception):  # Sample outputs may be for what ONNX Runtime cannot run.
        model = load_typed(case.source.model, case.inputs)
        flow = Flow(model.graph, case.inputs, in_float16)
        rounding = replace(rounding, through_float16=flow.outputs_among(flow.float16_values))
        quantised, amounts = flow.outputs_among(flow.quantised), flow.outputs_among(flow.amounts)
        flow.disturb()
        (plain,) = case.run()
        draws = case.run(editing.serialised(model), runs)
        return _measured(rounding, case, plain, draws, quantised, amounts)
    return rounding


def for_many_outputs(first: Rounding, case: Case, in_float16: bool) -> Rounding:
    """Each quantised output is a chance to pass its spread by luck, and a decoder has dozens."""
    runs = min(2 * sum(each.step is not None for each in first.spreads.values()), _MOST_DRAWS)
    return rounding_of(case, in_float16, runs) if runs > _DRAWS else first


def finer_roundings(case: Case, in_float16: bool) -> Iterator[Rounding]:
    """With the moves of one more run each time. Quantised outputs have a rule of their own."""
    with contextlib.suppress(Exception):
        path, inputs = case.source.model, case.inputs
        model = load_typed(path, inputs)
        flow = Flow(model.graph, inputs, in_float16)
        rounding = Rounding(flow.outputs_among(flow.float16_values))
        quantised = flow.outputs_among(flow.quantised)
        names = [n for n, a in case.expected.items() if a.dtype.kind == "f" and n not in quantised]
        if not names:
            return
        flow.disturb(FINE)
        (plain,), moves = case.run(), dict[str, list[Array]]()
        for draw in case.run(editing.serialised(model), _DRAWS):
            for name in names:
                if draw[name].shape == plain[name].shape == case.expected[name].shape:
                    moves = moves | {name: [*moves.get(name, ()), _gaps(draw[name], plain[name])]}
            yield replace(rounding, fine_moves=moves)


@np.errstate(invalid="ignore", over="ignore")
def _gaps(draw: Array, plain: Array) -> Array:
    gaps = np.abs(np.subtract(draw, plain, dtype=np.result_type(plain, np.float32)))
    return np.where(np.isfinite(gaps), gaps, 0)


def _measured(
    rounding: Rounding,
    case: Case,
    plain: dict[str, Array],
    draws: Iterator[dict[str, Array]],
    quantised: frozenset[str],
    amounts: frozenset[str],
) -> Rounding:
    moves, labels = dict[str, Array](), dict[str, list[Array]]()
    for name, array in plain.items():
        if array.shape != case.expected[name].shape:
            continue
        if array.dtype.kind == "f" or (name in amounts and array.dtype.name in _QUANTISED_TYPES):
            moves[name] = np.zeros(array.shape, np.result_type(array, np.float32))
        elif name in quantised:
            labels[name] = [array]
    for draw in draws:
        for name in (name for name in plain if draw[name].shape == plain[name].shape):
            if name in labels:
                labels[name].append(draw[name])
            elif name in moves:
                np.maximum(moves[name], _gaps(draw[name], plain[name]), out=moves[name])
    spreads = {
        name: Spread(most, _step(plain[name], most) if name in amounts else None)
        for name, most in moves.items()
    }
    return replace(rounding, spreads=spreads, labels=labels)


def _step(values: Array, moves: Array) -> float:
    """No level is nearer to zero than one step, and no move is shorter. Zero if nothing moves."""
    if not moves.any():
        return 0.0
    amounts = (np.abs(values, dtype=moves.dtype), moves)
    return min(float(each.min(initial=np.inf, where=each > 0)) for each in amounts)
