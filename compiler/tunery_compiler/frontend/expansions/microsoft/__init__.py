"""What ONNX Runtime's optimiser and quantiser write."""

from tunery_compiler.frontend.expansions.microsoft import (  # noqa: F401 (importing registers them)
    activations,
    attention,
    bitsandbytes,
    blocked_layout,
    embeddings,
    integer_products,
    layers,
    normalisation,
    qlinear,
    quantised_lstm,
    quantisers,
)
