"""If, Loop and Scan."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunery_compiler.operators.axes import axis_of, replaced
from tunery_compiler.operators.registry import converts
from tunery_compiler.tensors import scalars as s
from tunery_compiler.tensors.branches import Result, choose, of_fixed_rank
from tunery_compiler.tensors.builder import Builder
from tunery_compiler.tensors.flow import Iteration, Pattern, repeat
from tunery_compiler.tensors.scalars import Size
from tunery_compiler.tensors.tensor import Tensor


@dataclass(frozen=True)
class Subgraph:
    """`patterns` are its inputs' shapes, as far as inference has found them."""

    results: Callable[..., list[Result]]
    patterns: Sequence[Pattern | None]

    def run(self, *inputs: Tensor) -> list[Tensor]:
        return list(map(of_fixed_rank, self.results(*inputs)))

    def patterns_for(self, tensors: Sequence[Tensor], first: int) -> list[Pattern]:
        pairs = zip(self.patterns[first:], tensors, strict=False)
        return [[None] * tensor.rank if known is None else known for known, tensor in pairs]


@converts("If")
def if_(
    b: Builder, condition: Tensor, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Result, ...]:
    holds = condition.number()
    return tuple(choose(b, [(holds, then_branch.results), (s.negate(holds), else_branch.results)]))


@converts("Loop")
def loop(
    b: Builder,
    count: Tensor | None = None,
    goes_on: Tensor | None = None,
    *initial: Tensor,
    body: Subgraph,
) -> tuple[Tensor, ...]:
    if count is None and goes_on is None:
        raise b.unsupported("neither a count nor a condition, which would never end")

    def step(number: Tensor, carried: list[Tensor]) -> Iteration:
        pairs = zip((number, b.constant(True)), body.patterns, strict=False)
        going, *results = body.run(*(each.reshape(shape or ()) for each, shape in pairs), *carried)
        return Iteration(results[: len(initial)], results[len(initial) :], going)

    most, patterns = count.number() if count else None, body.patterns_for(initial, 2)
    return tuple(repeat(b, step, most, initial, patterns, goes_on or b.constant(True)))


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
    if b.node.opset < 9:  # All inputs then have a batch axis, and lengths may come first.
        if inputs[0] is not None:
            raise b.unsupported("the sequence lengths of opset 8")
        one = functools.partial(
            _scan, b, run=body.run, count=num_scan_inputs, directions=directions
        )
        return tuple(_scan(b, inputs[1:], lambda *each: one(each), len(inputs) - 1))
    results = _scan(b, inputs, body.run, num_scan_inputs, scan_input_axes, scan_input_directions)
    states = len(inputs) - num_scan_inputs
    stacks, zeros = results[states:], [0] * (len(results) - states)
    layouts = zip(stacks, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return *results[:states], *(_arranged(b, *layout) for layout in layouts)
