"""The two ways to compute a chain of layers: in one kernel, or with a kernel for each."""
