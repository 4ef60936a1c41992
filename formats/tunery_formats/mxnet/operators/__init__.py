"""MXNet's operators in terms of ONNX's. Importing a module registers its operators."""

from tunery_formats.mxnet.operators import (  # noqa: F401
    activations,
    creation,
    detection,
    elementwise,
    images,
    indexing,
    layers,
    normalisation,
    ordering,
    products,
    recurrent,
    reductions,
    sequences,
    shapes,
)
from tunery_formats.mxnet.operators.call import Call, Unsupported
from tunery_formats.mxnet.operators.registry import OPERATORS

__all__ = ["OPERATORS", "Call", "Unsupported"]
