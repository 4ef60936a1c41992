"""Kernel templates for CPUs. Adding one means a new file and a line in `catalogue.TEMPLATES`."""
