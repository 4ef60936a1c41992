"""The runtime, which is written in C, and what builds it and calls it."""
