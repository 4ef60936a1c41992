"""Attention, and the views through which it reads and writes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import scipy
from pydantic import BaseModel, Field

from tunery.arrays import Array
from tunery_compiler.workloads.dims import Dim, product, typical
from tunery_compiler.workloads.signature import Shape, fixed
from tunery_compiler.workloads.workload import Workload, dimensions

Function = Callable[..., Any]


class View(BaseModel, frozen=True):
    """Where the elements of a tensor lie within another, of `size` elements."""

    size: Dim
    offset: Dim
    strides: Shape

    def positions(self, shape: Shape) -> Array:
        axes = zip(np.indices(fixed(shape), sparse=True), fixed(self.strides), strict=True)
        return np.asarray(sum((steps * stride for steps, stride in axes), self.offset))

    def holds(self, shape: Shape) -> bool:
        """At the typical sizes."""
        last = sum((size - 1) * stride for size, stride in zip(shape, self.strides, strict=True))
        return (
            min(map(typical, (self.offset, *self.strides))) >= 0
            and typical(self.size - self.offset - last) > 0
        )


class Attention(Workload, frozen=True):
    """softmax(scale * queries . keys' + mask') . values, for each head of `batch`.

    `inputs` are queries, keys, values and perhaps the mask, which has a row for each key.
    All have their rows in one piece, except that a mask may repeat one value along them.

    A mask that `selects` replaces the scores where it is negative, and leaves the others alone.
    With a `selector`, it replaces them where that is negative, and is added to the others.
    """

    operator: Literal["attention"] = "attention"
    takes_epilogue: ClassVar[bool] = False
    batch: Shape
    queries: Dim
    keys: Dim
    depth: int
    columns: int
    scale: float
    inputs: tuple[View, ...]
    output: View
    # A scaled score becomes its tanh times this, before it is masked.
    cap: float | None = Field(default=None, exclude_if=lambda cap: cap is None)
    zeroes_nan: bool = False  # A softmax of NaN, as where all keys are masked, becomes zeros.
    # These hardly change a kernel's time, so all ways of masking share their records.
    selects: bool = Field(default=False, exclude=True)
    selector: View | None = Field(default=None, exclude=True)

    @property
    def views(self) -> tuple[View, ...]:
        """One for each tensor that the kernel reads."""
        return (*self.inputs, self.selector) if self.selector else self.inputs

    @property
    def input_shapes(self) -> list[Shape]:
        return [(view.size,) for view in self.views]

    def masked(self, where: Function, tanh: Function, score: Any, masks: Sequence[Any]) -> Any:
        """On arrays or expressions. `masks` are the values of the mask and its selector."""
        if self.cap is not None:
            score = tanh(score) * self.cap
        if not self.selects:
            return sum(masks, score)
        return where(masks[-1] < 0.0, masks[0], score + masks[0] if self.selector else score)

    @property
    def output_shape(self) -> Shape:
        return (self.output.size,)

    @property
    def input_spreads(self) -> list[float]:
        return [2 / abs(self.scale) / math.sqrt(self.depth), *super().input_spreads[1:]]

    @property
    def operations(self) -> int:
        return 2 * typical(
            product((*self.batch, self.queries, self.keys, self.depth + self.columns))
        )

    @property
    def label(self) -> str:
        return f"attention {dimensions(*self.batch, self.queries, self.keys)}, depth {self.depth}"

    @property
    def has_work(self) -> bool:
        sizes = [typical(size) for size in (*self.batch, self.queries, self.keys, self.columns)]
        written = typical(product((*self.batch, self.queries, self.columns)))
        pairs = zip(self.views, self._view_shapes, strict=False)
        is_whole = written == typical(self.output.size)
        return min(sizes) > 0 and is_whole and all(view.holds(shape) for view, shape in pairs)

    @property
    def _view_shapes(self) -> list[Shape]:
        widths = (self.depth, self.columns, self.queries, self.queries)
        matrices = [(self.queries, self.depth), *((self.keys, width) for width in widths)]
        return [(*self.batch, *matrix) for matrix in matrices]

    def compute(self, *arrays: Array) -> Array:
        matrices = [
            np.lib.stride_tricks.as_strided(
                array[typical(view.offset) :], fixed(shape), [4 * n for n in fixed(view.strides)]
            )
            for array, view, shape in zip(arrays, self.views, self._view_shapes, strict=False)
        ]
        result = np.zeros(fixed(self.output_shape), np.float32)
        positions = self.output.positions((*self.batch, self.queries, self.columns))
        for head in np.ndindex(fixed(self.batch)) if self.keys else ():
            queries, keys, values, *masks = (matrix[head] for matrix in matrices)
            scores = self.masked(np.where, np.tanh, keys @ queries.T * self.scale, masks)
            weights = scipy.special.softmax(scores, axis=0).T
            result[positions[head]] = (
                np.nan_to_num(weights) if self.zeroes_nan else weights
            ) @ values
        return result
