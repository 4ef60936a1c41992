"""What every workload has."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, Field

from tunery.arrays import Array
from tunery_compiler.workloads import dims
from tunery_compiler.workloads.dims import Dim, Open, Operations, Symbol
from tunery_compiler.workloads.dtypes import BYTE, DTypes
from tunery_compiler.workloads.epilogue import Epilogue
from tunery_compiler.workloads.rounding import InputRounding, in_bfloat16, on_row_levels
from tunery_compiler.workloads.signature import Arguments, Shape, Signature, TensorType


class Workload(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """Its fields make the key of its records, so a new one must be left out at its default."""

    operator: str
    epilogue: Epilogue = Epilogue()
    dtypes: DTypes = Field(
        default=DTypes(),
        validation_alias="dtype",
        serialization_alias="dtype",
        exclude_if=lambda dtypes: dtypes == DTypes(),
    )
    # With "rows" it takes one more input: the balance, with a factor for each place in a row.
    rounds: InputRounding | None = Field(default=None, exclude_if=lambda rounds: rounds is None)
    # No two neighbours along the depth can overflow 16 bits, whichever bytes they multiply.
    small_weights: bool = Field(default=False, exclude_if=lambda small: not small)
    # Or so few could that a kernel can take them out, and add them in extra steps.
    few_large_weights: bool = Field(default=False, exclude_if=lambda few: not few)
    # No column's sum can overflow 26 bits, whichever bytes and zero point come.
    small_sums: bool = Field(default=False, exclude_if=lambda small: not small)
    # It is a decoder's, and so most of its calls have a single row.
    takes_steps: bool = Field(default=False, exclude_if=lambda steps: not steps)
    takes_epilogue: ClassVar[bool] = True
    is_product: ClassVar[bool] = False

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
    def is_integer_product(self) -> bool:
        """If so, it also takes each input's zero point and then, if it has weights, a bias.

        Its sums are exact, in int32. Its weights have no zero point left: they are int8, or else
        int16 that span at most 256 values in each column.
        """
        return self.is_product and self.dtypes.inputs == BYTE

    @property
    def multiplies_integers(self) -> bool:
        return self.is_integer_product or self.rounds in ("rows", "blocks")

    @property
    def has_narrow_weights(self) -> bool:
        """Beside inputs in float32."""
        return self.dtypes.inputs == "float32" and self.dtypes.constants in ("bfloat16", "int8")

    @property
    def zero_point_shape(self) -> Shape:
        return (1,)

    @property
    def is_quantised(self) -> bool:
        return self.dtypes.inputs == BYTE or self.has_narrow_weights or self.epilogue.is_quantised

    @property
    def signature(self) -> Signature:
        def typed(shapes: Iterable[Shape | None], dtype: str) -> tuple[TensorType, ...]:
            return tuple(TensorType(shape, dtype) for shape in shapes if shape is not None)

        inputs = typed(self.input_shapes, self.dtypes.inputs)
        if self.is_integer_product:
            inputs += typed([self.zero_point_shape] * len(inputs), BYTE)
            inputs += typed([self.weight_shape and self.weight_shape[-1:]], "int32")
        if self.rounds == "rows":
            inputs += typed([inputs[0].shape[-1:]], "float32")
        return Signature(
            inputs=inputs,
            constants=typed([self.weight_shape], self.dtypes.constants),
            operands=self.epilogue.operand_types(self.output_shape, self.dtypes.operands),
            outputs=typed([self.output_shape], self.dtypes.outputs),
        )

    @property
    def symbols(self) -> list[Symbol]:
        """Its open sizes, by name. A kernel takes their values after its tensors."""
        found: list[Dim] = []
        _with_sizes(self, found.append)
        return sorted(dims.symbols(*found), key=str)

    def at(self, value_of: Callable[[Symbol], Any], using: Operations | None = None) -> Self:
        """With a value for each open size: a number to time it at, or a kernel's argument."""
        return _with_sizes(self, lambda size: dims.evaluate(size, value_of, using))

    @property
    def is_plain(self) -> bool:
        """Whether it is all float32, at fixed sizes. Plug-ins are offered no others."""
        return self.signature.is_float32 and not (self.symbols or self.is_quantised)

    @property
    def operations(self) -> int | None:
        """The multiplications and additions of a product, by its definition, at typical sizes."""
        return None

    @property
    def has_work(self) -> bool:
        """Whether its typical sizes suit each other, and leave no tensor empty."""
        return all(dims.typical(size) > 0 for tensor in self.signature for size in tensor.shape)

    @property
    def label(self) -> str:
        return f"{self.operator} {dimensions(*self.output_shape)}"

    @abstractmethod
    def compute(self, *arrays: Array) -> Array:
        """The result before the epilogue, from the inputs and then the weights. For fixed sizes."""

    def reference(self, arrays: Arguments[Array]) -> tuple[Array, ...]:
        """The outputs that a kernel must give."""
        return (self.epilogue.on_arrays(self.result(arrays), arrays.operands),)

    def result(self, arrays: Arguments[Array]) -> Array:
        """Before the epilogue, from weights that are not packed. Integers must come as float64."""
        if self.rounds == "rows":
            return self.compute(on_row_levels(np.multiply(*arrays.inputs)), *arrays.constants)
        if self.rounds:
            return self.compute(*map(in_bfloat16, arrays.inputs), *arrays.constants)
        if not self.is_integer_product:
            return self.compute(*arrays.inputs, *arrays.constants)
        count = len(self.input_shapes)
        centred = map(np.subtract, arrays.inputs[:count], arrays.inputs[count:])
        return sum(arrays.inputs[2 * count :], self.compute(*centred, *arrays.constants))


def _with_sizes(item: Any, replace: Callable[[Open], Any]) -> Any:
    if isinstance(item, BaseModel) and not isinstance(item, Epilogue | DTypes):
        return item.model_copy(update={name: _with_sizes(part, replace) for name, part in item})
    if isinstance(item, tuple):
        return tuple(_with_sizes(part, replace) for part in item)
    return replace(item) if isinstance(item, Open) else item


def dimensions(*sizes: Dim) -> str:
    """An open size is shown by its typical value, as in ~128."""
    shown = ("~" * isinstance(size, Open) + str(dims.typical(size)) for size in sizes)
    return "\N{MULTIPLICATION SIGN}".join(shown)
