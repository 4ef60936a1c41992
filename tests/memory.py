"""Measures memory so that the tests which ran earlier in this process do not count."""

import multiprocessing
import tracemalloc
from concurrent.futures import ProcessPoolExecutor


def peak_bytes(action):
    """The most that Python and NumPy hold for `action`, in the lesser of two runs.

    Either run may happen to rebuild the interpreter's table of interned strings, which takes
    megabytes. That leaves room for the other.
    """

    def peak():
        tracemalloc.start()
        try:
            action()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    return min(peak(), peak())


def in_new_process(function, *arguments):
    """For resident size, which depends on what is free in the heap."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()
