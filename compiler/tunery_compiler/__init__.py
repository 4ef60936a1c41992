"""Compiles an ONNX model into a tuned, verified artifact. It knows no HTTP, queue or SQL."""

from tunery_compiler.tuning.history import apply_history_best

__all__ = ["apply_history_best"]
