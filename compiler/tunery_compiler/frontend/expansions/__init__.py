"""Operators of other domains, and ones that ONNX has dropped, in terms of those that it has."""

from tunery_compiler.frontend.expansions import (  # noqa: F401 (importing registers them)
    classical,
    decoders,
    microsoft,
    retired,
)
from tunery_compiler.frontend.expansions.registry import EXPANSIONS, can_expand, expand

__all__ = ["EXPANSIONS", "can_expand", "expand"]
