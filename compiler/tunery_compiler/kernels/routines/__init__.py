"""Kernels that have one form, and so are not tuned."""
