"""What ONNX Runtime's model builder writes for decoders."""

from tunery_compiler.frontend.expansions.decoders import (  # noqa: F401 (importing registers them)
    block_weights,
    grouped_attention,
    rotary,
)
