"""The numeric part of ai.onnx.ml."""
