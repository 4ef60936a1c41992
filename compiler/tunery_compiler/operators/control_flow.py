"""If, Loop and Scan."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tunery_compiler.operators.axes import axis_of, replaced
from tunery_compiler.operators.registry import converts
from tunery_compiler.operators.sequences import Items, as_packed
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.branches import Result, choose, of_fixed_rank
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.flow import Iteration, Pattern, repeat
from tunery_compiler.tensors.packed import PART_PATTERNS, Packed
from tunery_compiler.tensors.scalars import Size
from tunery_compiler.tensors.tensor import Tensor

_Elements = Sequence[Pattern] | None  # The shapes of a sequence's elements. None for a tensor.


@dataclass(frozen=True)
class Subgraph:
    """`patterns` are the shapes of its inputs, or of their elements, as inference found them."""

    results: Callable[..., list[Result | Items]]
    patterns: Sequence[Pattern | None]


def _apart(b: Builder, values: Iterable[Result | Items]) -> tuple[list[Result], list[_Elements]]:
    """Loops and branches hand on only tensors, and so a sequence in its parts."""
    parts, kinds = list[Result](), list[_Elements]()
    for value in values:
        if isinstance(value, Items):
            sequence = as_packed(b, value)
            parts += sequence.parts
            kinds.append(sequence.patterns)
        else:
            parts.append(value)
            kinds.append(None)
    return parts, kinds


def _together(parts: Iterable[Result], kinds: Iterable[_Elements]) -> list[Any]:
    """Parts that are left over follow as they are."""
    rest = iter(parts)
    values = [
        next(rest) if kind is None else Packed.of_parts(map(of_fixed_rank, rest), kind)
        for kind in kinds
    ]
    return [*values, *rest]


def _either(b: Builder, *alternatives: Sequence[_Elements]) -> list[_Elements]:
    columns = list(zip(*alternatives, strict=True))
    b.require(
        all(len({kind is None for kind in kinds}) == 1 for kinds in columns),
        "a value is now a tensor and now a sequence",
    )
    return [
        None if kinds[0] is None else [each for kind in kinds for each in kind] for kinds in columns
    ]


def _tensors(b: Builder, values: Iterable[Result | Items]) -> list[Tensor]:
    parts, kinds = _apart(b, values)
    b.require(kinds.count(None) == len(kinds), "a sequence stands where a tensor must")
    return list(map(of_fixed_rank, parts))


@converts("If")
def if_(
    b: Builder, condition: Tensor, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Result | Packed, ...]:
    holds, found = condition.number(), list[list[_Elements]]()

    def run(branch: Subgraph) -> list[Result]:
        parts, kinds = _apart(b, branch.results())
        found.append(_either(b, kinds, *found[-1:]))
        return parts

    cases = [(holds, lambda: run(then_branch)), (s.negate(holds), lambda: run(else_branch))]
    return tuple(_together(choose(b, cases), found[-1]))


@converts("Loop")
def loop(
    b: Builder,
    count: Tensor | None = None,
    goes_on: Tensor | None = None,
    *initial: Tensor | Items,
    body: Subgraph,
) -> tuple[Tensor | Packed, ...]:
    if count is None and goes_on is None:
        raise b.unsupported("neither a count nor a condition, which would never end")
    first, kinds = _apart(b, initial)
    patterns, expected = list[Pattern](), list[_Elements]()
    for value, kind, known in zip(initial, kinds, body.patterns[2:], strict=True):
        if isinstance(value, Items):
            patterns += PART_PATTERNS
            expected.append(
                [[None] * len(each) for each in kind or ()] if known is None else [known]
            )
        else:
            patterns.append([None] * of_fixed_rank(value).rank if known is None else known)
            expected.append(None)

    def step(number: Tensor, carried: list[Tensor]) -> Iteration:
        pairs = zip((number, b.constant(True)), body.patterns, strict=False)
        given = (each.reshape(shape or ()) for each, shape in pairs)
        going, *results = body.results(*given, *_together(carried, expected))
        parts, after = _apart(b, results[: len(initial)])
        kinds[:] = _either(b, kinds, after)
        flag, *stacked = _tensors(b, [going, *results[len(initial) :]])
        return Iteration(_tensors(b, parts), stacked, flag)

    most, flag = count.number() if count else None, goes_on or b.constant(True)
    return tuple(_together(repeat(b, step, most, _tensors(b, first), patterns, flag), kinds))


def _slice_at(b: Builder, tensor: Tensor, axis: int, place: Size) -> Tensor:
    shape = replaced(tensor.shape, axis)
    return b.compute(shape, tensor.dtype, lambda i: tensor[(*i[:axis], place, *i[axis:])])


def _arranged(b: Builder, stack: Tensor, axis: int, is_reversed: int) -> Tensor:
    last, axis = stack.shape[0] - 1, axis_of(b, axis, stack.rank)
    ordered = b.compute(stack.shape, stack.dtype, lambda i: stack[(last - i[0], *i[1:])])
    order = [*range(1, axis + 1), 0, *range(axis + 1, stack.rank)]
    return (ordered if is_reversed else stack).transpose(order)


def _scan(
    b: Builder,
    inputs: Sequence[Tensor],
    run: Callable[..., Sequence[Tensor]],
    count: int,
    axes: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> list[Tensor]:
    """The last `count` inputs are scanned."""
    states, scanned = inputs[: len(inputs) - count], [t.stored() for t in inputs[-count:]]
    axes = [axis_of(b, n, t.rank) for n, t in zip(axes or [0] * count, scanned, strict=True)]
    length, *others = (tensor.shape[axis] for tensor, axis in zip(scanned, axes, strict=True))
    b.require(s.all_of(other == length for other in others), "the sequences differ in length")

    def step(number: Tensor, carried: list[Tensor]) -> Iteration:
        slices = (
            _slice_at(b, tensor, axis, length - 1 - number[()] if is_reversed else number[()])
            for tensor, axis, is_reversed in zip(
                scanned, axes, directions or [0] * count, strict=True
            )
        )
        results = run(*carried, *slices)
        return Iteration(results[: len(states)], results[len(states) :])

    return repeat(b, step, length, states)


@converts("Scan")
def scan(
    b: Builder,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    def run(*given: Tensor) -> list[Tensor]:
        return _tensors(b, body.results(*given))

    if b.node.opset < 9:  # All inputs then have a batch axis, and lengths may come first.
        if inputs[0] is not None:
            raise b.unsupported("the sequence lengths of opset 8")
        one = functools.partial(_scan, b, run=run, count=num_scan_inputs, directions=directions)
        return tuple(_scan(b, inputs[1:], lambda *each: one(each), len(inputs) - 1))
    results = _scan(b, inputs, run, num_scan_inputs, scan_input_axes, scan_input_directions)
    states = len(inputs) - num_scan_inputs
    stacks, zeros = results[states:], [0] * (len(results) - states)
    layouts = zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return *results[:states], *(_arranged(b, *layout) for layout in layouts)
