"""Initialisers that are also inputs. Those that a job does not name are weights."""

from collections.abc import Collection
from pathlib import Path

import onnx_ir as ir

from tunery.arrays import Array
from tunery_compiler.frontend.reading import read_model


def take_defaults(graph: ir.Graph, names: Collection[str]) -> dict[str, Array]:
    """Leaves the graph no input that has a value. Returns the values of those in `names`."""
    defaults = {}
    for value in list(graph.inputs):
        if value.const_value is None:
            continue
        if value.name in names:
            defaults[str(value.name)] = value.const_value.numpy().copy()
            del graph.initializers[str(value.name)]
            value.const_value = None
        else:
            graph.inputs.remove(value)
    return defaults


def read_defaults(path: Path, names: Collection[str]) -> dict[str, Array]:
    return take_defaults(read_model(path).graph, names) if names else {}
