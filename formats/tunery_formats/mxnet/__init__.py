"""Reads MXNet symbols and parameters, and converts them to ONNX. It does not use MXNet."""
