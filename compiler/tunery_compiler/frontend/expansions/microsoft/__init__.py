"""What ONNX Runtime's optimiser and quantiser write."""

from tunery_compiler.frontend.expansions.microsoft import (  # noqa: F401 (importing registers them)
    normalisation,
    qlinear,
)
