"""Runs and times kernels and models, in child processes and on devices. It knows no records."""
