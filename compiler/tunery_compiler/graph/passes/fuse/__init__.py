"""Moves element-wise work into the kernels before it."""
