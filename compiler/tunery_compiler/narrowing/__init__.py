"""Finds the fastest precision for each layer that keeps a model within a limit of error.

Each plan is written as an ONNX file, and compiled like any other. `driver.py` is the whole path.
"""
