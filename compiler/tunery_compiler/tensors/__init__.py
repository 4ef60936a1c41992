"""The language that operators are written in. It gives kernels, and a VM program that calls them.

A size is an int if it is known now, and a `Scalar` if only a run shows it. The same code serves
both, so a check is made when compiling where it can be, and in the artifact where it cannot.
"""
