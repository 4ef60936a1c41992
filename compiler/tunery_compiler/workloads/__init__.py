"""What a kernel computes, without names or weights. It computes in float32.

Images are channels-last, and a weight's last axis is the output channel. Each workload also says
what it means in NumPy, against which every candidate kernel is checked.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import scipy
from pydantic import BaseModel, Field, TypeAdapter

from tunery.arrays import Array
from tunery.constants import Precision
from tunery_compiler.workloads.epilogue import Epilogue

Shape = tuple[int, ...]


class Axis(BaseModel, frozen=True):
    """How a window slides along one axis. With ceil mode, the last may overhang the padding."""

    size: int
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    outputs: int

    @property
    def reach(self) -> int:
        """The positions that the windows cover, counted from the start of the padding."""
        return (self.outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def leaves_image(self) -> bool:
        return self.before > 0 or self.reach > self.size


class Workload(BaseModel, frozen=True):
    operator: str
    epilogue: Epilogue = Epilogue()
    # Of its tensors in memory. Records name it only if it is not the default.
    dtype: Precision = Field(default="float32", exclude_if=lambda dtype: dtype == "float32")
    takes_epilogue: ClassVar[bool] = True

    @property
    @abstractmethod
    def input_shapes(self) -> list[Shape]: ...

    @property
    @abstractmethod
    def output_shape(self) -> Shape: ...

    @property
    def input_spreads(self) -> list[float]:
        """The deviations of test inputs at which no activation saturates and hides an error."""
        return [1.0] * len(self.input_shapes)

    @property
    def weight_shape(self) -> Shape | None:
        return None

    @property
    def operand_shapes(self) -> list[Shape]:
        shapes = {"channel": self.output_shape[-1:], "element": self.output_shape}
        return [shapes[kind] for kind in self.epilogue.operands]

    @property
    def operations(self) -> int | None:
        """The multiplications and additions of a product, by its definition."""
        return None

    @property
    def label(self) -> str:
        return f"{self.operator} {_by(*self.output_shape)}"

    @abstractmethod
    def compute(self, *arrays: Array) -> Array:
        """The result before the epilogue, from the inputs and then the weights."""

    def reference(self, arrays: Sequence[Array], operands: Sequence[Array]) -> Array:
        return self.epilogue.on_arrays(self.compute(*arrays), operands)


class Dense(Workload, frozen=True):
    """A matrix times constant weights. A 1x1 convolution is one too."""

    operator: Literal["dense"] = "dense"
    rows: int
    depth: int
    columns: int

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.rows, self.depth)]

    @property
    def output_shape(self) -> Shape:
        return (self.rows, self.columns)

    @property
    def weight_shape(self) -> Shape:
        return (self.depth, self.columns)

    @property
    def operations(self) -> int:
        return 2 * self.rows * self.depth * self.columns

    @property
    def label(self) -> str:
        return f"dense {_by(self.rows, self.depth)} by {_by(*self.weight_shape)}"

    def compute(self, *arrays: Array) -> Array:
        return arrays[0] @ arrays[1]


class MatMul(Workload, frozen=True):
    """A batch of products whose both sides arrive at run time."""

    operator: Literal["matmul"] = "matmul"
    batch: int
    rows: int
    depth: int
    columns: int

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.batch, self.rows, self.depth), (self.batch, self.depth, self.columns)]

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.rows, self.columns)

    @property
    def input_spreads(self) -> list[float]:
        return [1, 1 / math.sqrt(self.depth)]

    @property
    def operations(self) -> int:
        return 2 * self.depth * math.prod(self.output_shape)

    def compute(self, *arrays: Array) -> Array:
        return arrays[0] @ arrays[1]


class View(BaseModel, frozen=True):
    """Where the elements of a tensor lie within another, of `size` elements."""

    size: int
    offset: int
    strides: tuple[int, ...]

    def positions(self, shape: Shape) -> Array:
        axes = zip(np.indices(shape, sparse=True), self.strides, strict=True)
        return np.asarray(sum((steps * stride for steps, stride in axes), self.offset))


class Attention(Workload, frozen=True):
    """softmax(scale * queries . keys' + mask') . values, for each head of `batch`.

    `inputs` are queries, keys, values and perhaps the mask, which has a row for each key.
    All have their rows in one piece, except that a mask may repeat one value along them.

    A mask that `selects` replaces the scores where it is negative, and leaves the others alone.
    With a `selector`, it replaces them where that is negative, and is added to the others.
    """

    operator: Literal["attention"] = "attention"
    takes_epilogue: ClassVar[bool] = False
    batch: tuple[int, ...]
    queries: int
    keys: int
    depth: int
    columns: int
    scale: float
    inputs: tuple[View, ...]
    output: View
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

    def masked(self, where: Callable[..., Any], score: Any, masks: Sequence[Any]) -> Any:
        """On arrays or expressions. `masks` are the values of the mask and its selector."""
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
        return 2 * math.prod(self.batch) * self.queries * self.keys * (self.depth + self.columns)

    @property
    def label(self) -> str:
        return f"attention {_by(*self.batch, self.queries, self.keys)}, depth {self.depth}"

    def compute(self, *arrays: Array) -> Array:
        widths = (self.depth, self.columns, self.queries, self.queries)
        shapes = [(self.queries, self.depth), *((self.keys, width) for width in widths)]
        matrices = [
            np.lib.stride_tricks.as_strided(
                array[view.offset :], (*self.batch, *shape), [4 * step for step in view.strides]
            )
            for array, view, shape in zip(arrays, self.views, shapes, strict=False)
        ]
        result = np.empty(self.output_shape, np.float32)
        positions = self.output.positions((*self.batch, self.queries, self.columns))
        for head in np.ndindex(self.batch):
            queries, keys, values, *masks = (matrix[head] for matrix in matrices)
            scores = self.masked(np.where, keys @ queries.T * self.scale, masks)
            weights = scipy.special.softmax(scores, axis=0).T
            result[positions[head]] = (
                np.nan_to_num(weights) if self.zeroes_nan else weights
            ) @ values
        return result


class RowWise(Workload, frozen=True):
    rows: int
    channels: int

    @property
    def input_shapes(self) -> list[Shape]:
        return [self.output_shape]

    @property
    def output_shape(self) -> Shape:
        return (self.rows, self.channels)


class Softmax(RowWise, frozen=True):
    operator: Literal["softmax"] = "softmax"

    def compute(self, *arrays: Array) -> Array:
        return scipy.special.softmax(arrays[0], axis=1)


class Normalise(RowWise, frozen=True):
    """Divides each row by its root mean square. If it `centres` them first, this is LayerNorm."""

    operator: Literal["normalise"] = "normalise"
    centres: bool
    epsilon: float

    def compute(self, *arrays: Array) -> Array:
        rows = arrays[0] - arrays[0].mean(axis=1, keepdims=True) if self.centres else arrays[0]
        return rows / np.sqrt(np.square(rows).mean(axis=1, keepdims=True) + self.epsilon)


class Transpose(Workload, frozen=True):
    """Of a batch of matrices. `rows` and `columns` are those of the result."""

    operator: Literal["transpose"] = "transpose"
    batch: int
    rows: int
    columns: int

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.batch, self.columns, self.rows)]

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.rows, self.columns)

    def compute(self, *arrays: Array) -> Array:
        return arrays[0].swapaxes(1, 2)


class Concatenate(Workload, frozen=True):
    operator: Literal["concatenate"] = "concatenate"
    rows: int
    widths: tuple[int, ...]

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.rows, width) for width in self.widths]

    @property
    def output_shape(self) -> Shape:
        return (self.rows, sum(self.widths))

    def compute(self, *arrays: Array) -> Array:
        return np.concatenate(arrays, axis=1)


class Windowed(Workload, frozen=True):
    """A window slides over images. A one-dimensional signal is an image of height 1."""

    batch: int
    y: Axis
    x: Axis
    channels: int

    @property
    def input_shapes(self) -> list[Shape]:
        return [(self.batch, self.y.size, self.x.size, self.channels)]

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.y.outputs, self.x.outputs, self.channels)

    def _taps(self, image: Array, padding: float, overhang: float) -> Iterator[Array]:
        """For each position in the window, row by row, what all the windows see there."""
        y, x = self.y, self.x
        widths = [(0, 0), (y.before, y.after), (x.before, x.after), (0, 0)]
        image = np.pad(image, widths, constant_values=padding)
        widths = [(0, 0), (0, y.stride), (0, x.stride), (0, 0)]
        image = np.pad(image, widths, constant_values=overhang)
        for down, across in np.ndindex(y.kernel, x.kernel):
            tap = image[:, down * y.dilation :: y.stride, across * x.dilation :: x.stride]
            yield tap[:, : y.outputs, : x.outputs]


class Conv(Windowed, frozen=True):
    operator: Literal["conv"] = "conv"
    filters: int
    groups: int = 1
    planar_input: bool = False  # The input alone is channels-first, as a model's image is.

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.channels == self.filters > 1

    @property
    def input_shapes(self) -> list[Shape]:
        if self.planar_input:
            return [(self.batch, self.channels, self.y.size, self.x.size)]
        return super().input_shapes

    @property
    def output_shape(self) -> Shape:
        return (self.batch, self.y.outputs, self.x.outputs, self.filters)

    @property
    def weight_shape(self) -> Shape:
        return (self.y.kernel, self.x.kernel, self.channels // self.groups, self.filters)

    @property
    def operations(self) -> int:
        return 2 * math.prod(self.weight_shape[:3]) * math.prod(self.output_shape)

    @property
    def label(self) -> str:
        window, image = _by(self.y.kernel, self.x.kernel), _by(self.y.size, self.x.size)
        stride = f"/{self.x.stride}" * (self.x.stride > 1)
        return f"conv {window}{stride} on {image}, {self.channels} to {self.filters}"

    def compute(self, *arrays: Array) -> Array:
        image, weights = arrays
        if self.planar_input:
            image = image.transpose(0, 2, 3, 1)
        pixels, depth = math.prod(self.output_shape[:3]), self.channels // self.groups
        by_tap = weights.reshape(-1, depth, self.groups, self.filters // self.groups)
        total = np.zeros((self.groups, pixels, self.filters // self.groups), image.dtype)
        for tap, matrices in zip(self._taps(image, 0, 0), by_tap, strict=True):
            total += tap.reshape(pixels, self.groups, depth).swapaxes(0, 1) @ matrices.swapaxes(
                0, 1
            )
        return total.swapaxes(0, 1).reshape(self.output_shape)


class Pool(Windowed, frozen=True):
    operator: Literal["max_pool", "average_pool"]
    counts_padding: bool = False

    def compute(self, *arrays: Array) -> Array:
        (image,) = arrays
        if self.operator == "max_pool":
            return np.max(list(self._taps(image, -np.inf, -np.inf)), axis=0)
        counted = self._taps(np.ones_like(image[:1, :, :, :1]), self.counts_padding, 0)
        return np.asarray(sum(self._taps(image, 0, 0)) / sum(counted))


_ANY_WORKLOAD: TypeAdapter[Workload] = TypeAdapter(
    Annotated[
        Dense | MatMul | Attention | Softmax | Normalise | Transpose | Concatenate | Conv | Pool,
        Field(discriminator="operator"),
    ]
)


def _by(*sizes: int) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, sizes))


def parse_workload(fields: dict[str, Any]) -> Workload:
    return _ANY_WORKLOAD.validate_python(fields)
