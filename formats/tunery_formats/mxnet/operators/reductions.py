"""Sums, means, extremes and norms."""

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, Unsupported
from tunery_formats.mxnet.operators.registry import operator


def _reduce(op_type: str, call: Call, data: Tensor) -> Tensor:
    axes = named = sorted({data.axis(axis) for axis in call.integers("axis", [])})
    if call.flag("exclude") or not named:
        axes = [axis for axis in range(data.rank) if axis not in named]
    return data.reduce(op_type, axes, call.flag("keepdims")) if axes else data


def _register(op_type: str, *names: str) -> None:
    @operator(*names)
    def reduction(call: Call, data: Tensor) -> Tensor:
        return _reduce(op_type, call, data)


_register("ReduceSum", "sum", "sum_axis")
_register("ReduceMean", "mean")
_register("ReduceProd", "prod")
_register("ReduceMax", "max", "max_axis")
_register("ReduceMin", "min", "min_axis")


@operator("norm")
def norm(call: Call, data: Tensor) -> Tensor:
    order = call.integer("ord", 2)
    if order not in (1, 2):
        raise Unsupported(f"ord={order}")
    if order == 1:
        result = _reduce("ReduceSum", call, data.apply("Abs"))
    else:
        result = _reduce("ReduceSum", call, data * data).apply("Sqrt")
    return result.cast(call.dtype(result.dtype.name, "out_dtype"))
