"""Keeps the tensors of a quantised model in bytes, and makes integer kernels of its products."""
