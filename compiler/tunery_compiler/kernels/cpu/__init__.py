"""The templates for CPUs, one algorithm a file."""
