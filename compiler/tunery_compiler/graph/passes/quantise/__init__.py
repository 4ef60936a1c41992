"""Chooses narrower number types for the kernels' tensors."""
