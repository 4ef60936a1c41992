"""The numeric part of `ai.onnx.ml`. Where ONNX leaves a result open, it is ONNX Runtime's."""

from tunery_compiler.frontend.expansions.classical import (  # noqa: F401 (importing registers them)
    encoders,
    linear,
    preprocessing,
    support_vectors,
    trees,
)
