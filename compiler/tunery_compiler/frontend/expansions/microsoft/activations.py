"""Activations, alone or fused with the layer before them. They end in that layer's epilogue."""

from typing import Any

import onnx_ir as ir

from tunery_compiler.frontend.expansions import retired
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands

_OPSET = 20  # The first with Gelu.
# The settings of each, in the order of a fused node's list.
_SETTINGS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Celu", "Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "ParametricSoftplus", "ScaledTanh"), ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}
_RETIRED = {"ParametricSoftplus": retired.parametric_softplus, "ScaledTanh": retired.scaled_tanh}


@expands(MICROSOFT, "Gelu", "BiasGelu", "FastGelu")
def gelu(spelling: Spelling, data: ir.Value, bias: ir.Value | None = None) -> ir.Value:
    if bias:
        data = spelling.operator("Add", data, bias)
    form = "tanh" if spelling.node.op_type == "FastGelu" else "none"
    return spelling.operator("Gelu", data, opset=_OPSET, approximate=form)


@expands(MICROSOFT, "QuickGelu")
def quick_gelu(spelling: Spelling, data: ir.Value, alpha: float = 1.702) -> ir.Value:
    gate = spelling.operator("Sigmoid", retired.scaled(spelling, data, alpha))
    return spelling.operator("Mul", data, gate)


def settings_of(spelling: Spelling, activation: str) -> tuple[str, ...]:
    if activation not in _SETTINGS:
        raise spelling.unsupported(f"the activation {activation!r}")
    return _SETTINGS[activation]


def activated(spelling: Spelling, data: ir.Value, activation: str, **given: Any) -> ir.Value:
    names = settings_of(spelling, activation)
    spelling.require(given.keys() >= set(names), f"{activation} needs {' and '.join(names)}")
    settings = {name: given[name] for name in names}
    if activation in _RETIRED:
        return _RETIRED[activation](spelling, data, **settings)
    if activation == "Clip":
        bounds = (spelling.number(bound, data) for bound in settings.values())
        return spelling.operator("Clip", data, *bounds)
    return spelling.operator(activation, data, opset=_OPSET, **settings)
