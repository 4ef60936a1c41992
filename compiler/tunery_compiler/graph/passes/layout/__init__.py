"""Keeps images channels-last between kernels, and makes kernels of the copies that remain."""
