"""The transforms that turn a model's scores into its result."""

import math

import onnx_ir as ir

from tunery_compiler.frontend.expansions.registry import Spelling
from tunery_compiler.graph import nodes

# As ONNX Runtime numbers them. ONNX's own text swaps the second and the third.
TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")

_NEARLY_ZERO = 1e-7
_WINITZKI = 0.147  # The constant in his approximation of the inverse of erf.


def transformed(spelling: Spelling, scores: ir.Value, transform: str) -> ir.Value:
    """ONNX Runtime applies only the probit to a single column."""
    spelling.require(transform in TRANSFORMS, f"there is no transform {transform!r}")
    if transform == "PROBIT":
        return _probit(spelling, scores)
    if transform == "NONE" or nodes.shape(scores)[1] == 1:
        return scores
    if transform == "SOFTMAX_ZERO":
        return _softmax_but_zeros(spelling, scores)
    return spelling.operator("Sigmoid" if transform == "LOGISTIC" else "Softmax", scores)


def for_both_classes(
    spelling: Spelling, score: ir.Value, transform: str, is_probability: bool
) -> ir.Value:
    """From the second class's. Only the logistic function is applied then."""
    spelling.require(transform in TRANSFORMS, f"there is no transform {transform!r}")
    if transform == "PROBIT":  # ONNX Runtime leaves half of that result unwritten.
        raise spelling.unsupported("PROBIT on one score for two classes")
    op, is_logistic = spelling.operator, transform == "LOGISTIC"
    both = op("Mul", score, spelling.number([-1, 1], score))
    if is_probability and not is_logistic:
        return op("Add", both, spelling.number([1, 0], score))
    return op("Sigmoid", both) if is_logistic else both


def _softmax_but_zeros(spelling: Spelling, scores: ir.Value) -> ir.Value:
    op = spelling.operator
    highest = op("ReduceMax", scores, axes=[1])
    counts = op("Greater", op("Abs", scores), spelling.number(_NEARLY_ZERO, scores))
    left_out = op("Mul", scores, op("Exp", op("Neg", highest)))
    powers = op("Where", counts, op("Exp", op("Sub", scores, highest)), left_out)
    total = op(
        "ReduceSum", op("Where", counts, powers, spelling.number(0, scores)), spelling.sizes([1])
    )
    return op("Div", powers, total)


def _probit(spelling: Spelling, scores: ir.Value) -> ir.Value:
    """With ONNX Runtime's approximation, which is up to 2e-3 off."""
    op = spelling.operator

    def number(value: float) -> ir.Value:
        return spelling.number(value, scores)

    centred = op("Sub", op("Mul", scores, number(2)), number(1))
    log = op("Log", op("Mul", op("Sub", number(1), centred), op("Add", number(1), centred)))
    middle = op("Add", number(2 / (math.pi * _WINITZKI)), op("Mul", log, number(0.5)))
    root = op("Sqrt", op("Sub", op("Mul", middle, middle), op("Mul", log, number(1 / _WINITZKI))))
    size = op("Mul", op("Sqrt", op("Sub", root, middle)), number(math.sqrt(2)))
    return op("Mul", op("Sign", centred), size)
