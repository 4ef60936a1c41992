"""Activations, softmax, and the layers that do something only in training."""

import math

from tunery_formats.mxnet.builder import Tensor
from tunery_formats.mxnet.operators.call import Call, Unsupported, expect_shape
from tunery_formats.mxnet.operators.registry import AFTER_THE_DATA, operator

_ACTIVATIONS = {
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softrelu": "Softplus",
    "softsign": "Softsign",
    "tanh": "Tanh",
}


@operator("Activation")
def activation(call: Call, data: Tensor) -> Tensor:
    return data.apply(_ACTIVATIONS[call.choice("act_type", *_ACTIVATIONS)])


@operator("LeakyReLU", weights=AFTER_THE_DATA)
def leaky_relu(call: Call, data: Tensor, gamma: Tensor | None = None) -> Tensor:
    kinds = ("leaky", "elu", "gelu", "prelu", "rrelu", "selu")
    match call.choice("act_type", *kinds, default="leaky"):
        case "leaky":
            return data.apply("LeakyRelu", alpha=call.number("slope", 0.25))
        case "elu":
            return data.apply("Elu", alpha=call.number("slope", 0.25))
        case "selu":
            return data.apply("Selu")
        case "gelu":
            return data * ((data / math.sqrt(2)).apply("Erf") + 1) * 0.5
        case "rrelu":  # Training draws the slope. Prediction takes its mean.
            bounds = call.number("lower_bound", 0.125), call.number("upper_bound", 0.334)
            return data.apply("LeakyRelu", alpha=sum(bounds) / 2)
    if gamma is None:
        raise ValueError("it lacks its slopes")
    # The slopes line up with the axes after the first.
    slopes = gamma.reshape(*gamma.shape, *[1] * (data.rank - 1 - gamma.rank))
    return (data > 0).where(data, data * slopes)


@operator("hard_sigmoid")
def hard_sigmoid(call: Call, data: Tensor) -> Tensor:
    return data.apply("HardSigmoid", alpha=call.number("alpha", 0.2), beta=call.number("beta", 0.5))


def _logits(call: Call, data: Tensor) -> Tensor:
    if call.has("dtype") and call.dtype() != "float16":
        data = data.cast(call.dtype())
    return data / call.number("temperature") if call.has("temperature") else data


@operator("softmax")
def softmax(call: Call, data: Tensor, lengths: Tensor | None = None) -> Tensor:
    axis, logits = data.axis(call.integer("axis", -1)), _logits(call, data)
    if not call.flag("use_length"):
        return logits.apply("Softmax", axis=axis)
    if lengths is None:
        raise ValueError("it lacks its lengths")
    expect_shape(lengths, "lengths", *(data.shape[:axis] + data.shape[axis + 1 :] or (1,)))
    ends = lengths.cast("int32").reshape(*data.shape[:axis], 1, *data.shape[axis + 1 :])
    is_within = call.graph.positions(data.shape[axis], "int32").along(axis, data.rank) < ends
    weights = is_within.where(logits, -math.inf).apply("Softmax", axis=axis)
    return weights.apply("IsNaN").where(0, weights)  # A length of 0 gives zeros.


@operator("softmin")
def softmin(call: Call, data: Tensor) -> Tensor:
    return softmax(call, data.apply("Neg"))


@operator("log_softmax")
def log_softmax(call: Call, data: Tensor) -> Tensor:
    return _logits(call, data).apply("LogSoftmax", axis=data.axis(call.integer("axis", -1)))


@operator("SoftmaxActivation")
def softmax_activation(call: Call, data: Tensor) -> Tensor:
    mode = call.choice("mode", "instance", "channel", default="instance")
    return data.apply("Softmax", axis=1 if mode == "channel" else -1)


@operator("SoftmaxOutput", "Softmax", takes_label=True)
def softmax_output(call: Call, data: Tensor) -> Tensor:
    if call.flag("multi_output"):
        return data.apply("Softmax", axis=1)
    if call.flag("preserve_shape"):
        return data.apply("Softmax", axis=-1)
    return data.reshape(data.shape[0], -1).apply("Softmax", axis=1).reshape(*data.shape)


@operator("LogisticRegressionOutput", takes_label=True)
def logistic_regression_output(_: Call, data: Tensor) -> Tensor:
    return data.apply("Sigmoid")


@operator("LinearRegressionOutput", "MAERegressionOutput", "SVMOutput", takes_label=True)
@operator("BlockGrad", "stop_gradient", "MakeLoss", "_copy", "identity")
@operator("make_loss", name_output=lambda _call, _index: "loss")
@operator("cast_storage", "_CrossDeviceCopy", "_contrib_gradientmultiplier")
def identity(_: Call, data: Tensor) -> Tensor:
    return data


@operator("Dropout")
def dropout(call: Call, data: Tensor) -> Tensor:
    if call.text("mode", "training") != "training" and call.number("p", 0.5) > 0:
        raise Unsupported("mode=always, which is random in prediction too")
    return data
