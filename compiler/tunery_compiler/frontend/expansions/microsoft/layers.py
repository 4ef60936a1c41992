"""Convolutions and matrix products of floats, with the neighbours that they have absorbed."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tunery_compiler.frontend.expansions.microsoft.activations import activated, settings_of
from tunery_compiler.frontend.expansions.registry import MICROSOFT, Spelling, expands
from tunery_compiler.frontend.expansions.retired import scaled
from tunery_compiler.operators.convolution import SLIDING

WINDOW = (*SLIDING, "kernel_shape")
_ACTIVATION_SETTINGS = ("activation_alpha", "activation_beta", "activation_gamma")


@expands(MICROSOFT, "FusedConv", also=(*WINDOW, "group"))
def fused_conv(
    spelling: Spelling,
    data: ir.Value,
    weights: ir.Value,
    bias: ir.Value | None = None,
    residual: ir.Value | None = None,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> ir.Value:
    result = spelling.operator("Conv", data, weights, *filter(None, [bias]), **attributes)
    if residual:
        result = spelling.operator("Add", result, residual)
    if not activation:
        return result
    settings = dict(zip(settings_of(spelling, activation), activation_params, strict=False))
    return activated(spelling, result, activation, **settings)


@expands(MICROSOFT, "FusedGemm", also=("alpha", "beta", "transA", "transB", *_ACTIVATION_SETTINGS))
def fused_gemm(
    spelling: Spelling, *inputs: ir.Value | None, activation: str, **attributes: Any
) -> ir.Value:
    settings = {
        name.removeprefix("activation_"): attributes.pop(name)
        for name in _ACTIVATION_SETTINGS
        if name in attributes
    }
    result = spelling.operator("Gemm", *inputs, **attributes)
    return activated(spelling, result, activation, **settings)


@expands(
    MICROSOFT,
    *("FusedMatMul", "TransposeMatMul"),
    also=("transA", "transB", "transBatchA", "transBatchB"),
)
def fused_matmul(
    spelling: Spelling, left: ir.Value, right: ir.Value, alpha: float = 1.0, **flags: int
) -> ir.Value:
    def oriented(value: ir.Value, side: str) -> ir.Value:
        swaps, moves_rows = flags.get(f"trans{side}"), flags.get(f"transBatch{side}")
        if not (swaps or moves_rows):
            return value
        if value.shape is None:
            raise spelling.unsupported("an input whose rank depends on data")
        order = list(range(len(value.shape)))
        if moves_rows:  # They come before the batch.
            order.insert(-1, order.pop(0))
        if swaps:
            order[-2:] = reversed(order[-2:])
        return spelling.transpose(value, order)

    product = spelling.operator("MatMul", oriented(left, "A"), oriented(right, "B"))
    return scaled(spelling, product, alpha)
