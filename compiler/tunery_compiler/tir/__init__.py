"""The language that templates are written in: low-level TIR, loop by loop."""
