"""Reads Einsum's equations."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

Label = str | int  # The axes of an ellipsis are numbered from its end.


class Equation(NamedTuple):
    operands: list[list[Label]]
    result: list[Label]


def read_equation(equation: str, ranks: Sequence[int]) -> Equation | None:
    """None if it does not fit operands of these ranks."""
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    operands = list(map(_labels, terms, ranks))
    if len(terms) != len(ranks) or list(map(len, operands)) != list(ranks):
        return None
    if not arrow:
        counts = Counter(given)
        wanted = "..." + "".join(sorted(c for c in counts if c.isalpha() and counts[c] == 1))
    known = {label for labels in operands for label in labels}
    hidden = sum(isinstance(label, int) for label in known)
    result = _labels(wanted, len(wanted.replace("...", "")) + hidden)
    return Equation(operands, result) if len(known & set(result)) == len(result) else None


def _labels(term: str, rank: int) -> list[Label]:
    before, ellipsis, after = term.partition("...")
    hidden = rank - len(before) - len(after) if ellipsis else 0
    return [*before, *range(-hidden, 0), *after]
