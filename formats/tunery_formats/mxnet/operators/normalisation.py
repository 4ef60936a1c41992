"""Normalisation layers."""

from collections.abc import Sequence

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, Unsupported, expect_rank, expect_shape
from tunery_formats.mxnet.operators.registry import AFTER_THE_DATA, operator
from tunery_formats.mxnet.sizes import typical


@operator(
    "BatchNorm",
    "BatchNorm_v1",
    "CuDNNBatchNorm",
    "_contrib_SyncBatchNorm",
    weights=AFTER_THE_DATA,
)
def batch_norm(
    call: Call, data: Tensor, gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor
) -> Tensor:
    axis = data.axis(call.integer("axis", 1))
    for parameter in (gamma, beta, mean, variance):
        expect_shape(parameter, "parameters", data.shape[axis])
    if call.flag("fix_gamma", True):  # The file holds a gamma all the same.
        gamma = call.graph.full(gamma.shape, 1, gamma.dtype)
    parameters = (parameter.cast(data.dtype) for parameter in (gamma, beta, mean, variance))
    result = data.move_axis(axis, 1).apply(
        "BatchNormalization", *parameters, epsilon=call.number("eps", 1e-3)
    )
    return result.move_axis(1, axis)


@operator("_contrib_BatchNormWithReLU", weights=AFTER_THE_DATA)
def batch_norm_with_relu(call: Call, *inputs: Tensor) -> Tensor:
    return batch_norm(call, *inputs).apply("Relu")


@operator("LayerNorm", weights=AFTER_THE_DATA)
def layer_norm(call: Call, data: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    axis = call.integer("axis", -1)
    rows = data.move_axis(axis, -1)
    for parameter in (gamma, beta):
        expect_shape(parameter, "parameters", rows.shape[-1])
    result = rows.apply("LayerNormalization", gamma, beta, epsilon=call.number("eps", 1e-5))
    return result.move_axis(-1, axis)


@operator("InstanceNorm", weights=AFTER_THE_DATA)
def instance_norm(call: Call, data: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    expect_rank(data, 3, 4, 5)
    for parameter in (gamma, beta):
        expect_shape(parameter, "parameters", data.shape[1])
    return data.apply("InstanceNormalization", gamma, beta, epsilon=call.number("eps", 1e-3))


@operator("GroupNorm", weights=AFTER_THE_DATA)
def group_norm(call: Call, data: Tensor, gamma: Tensor, beta: Tensor) -> Tensor:
    groups = call.integer("num_groups", 1)
    if typical(data.shape[1]) % groups:
        raise ValueError(f"{data.shape[1]} channels make no {groups} groups")
    for parameter in (gamma, beta):
        expect_shape(parameter, "parameters", groups)
    grouped = data.reshape(data.shape[0], groups, -1)
    result = grouped.apply("InstanceNormalization", gamma, beta, epsilon=call.number("eps", 1e-5))
    return result.reshape(*data.shape)


@operator("L2Normalization")
def l2_normalization(call: Call, data: Tensor) -> Tensor:
    modes: dict[str, Sequence[int]] = {
        "instance": range(1, data.rank),
        "channel": [1],
        "spatial": range(2, data.rank),
    }
    axes = modes[call.choice("mode", *modes, default="instance")]
    if not axes:
        raise ValueError("it needs more dimensions")
    return data / ((data * data).reduce("ReduceSum", axes) + call.number("eps", 1e-10)).apply(
        "Sqrt"
    )


@operator("LRN")
def local_response_norm(call: Call, data: Tensor) -> Tensor:
    expect_rank(data, 4)
    size = call.integer("nsize")
    if size < 1 or size % 2 == 0:
        raise Unsupported(f"nsize={size}")
    alpha, beta = call.number("alpha", 1e-4), call.number("beta", 0.75)
    return data.apply("LRN", size=size, alpha=alpha, beta=beta, bias=call.number("knorm", 2.0))
