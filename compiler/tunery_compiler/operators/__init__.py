"""A converter for each ONNX operator that no template takes and no function defines."""

from tunery_compiler.operators import (  # noqa: F401 (importing registers them)
    activations,
    control_flow,
    convolution,
    cutting,
    elementwise,
    generating,
    indexing,
    normalisation,
    pooling,
    products,
    quantisation,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shaping,
    signals,
    suppression,
)
from tunery_compiler.operators.registry import CONVERTERS

__all__ = ["CONVERTERS"]
