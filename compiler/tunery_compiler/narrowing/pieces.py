"""Runs the float32 model on ONNX Runtime a piece at a time, so that any layer can be looked into.

Each layer is a piece, and so are the nodes between two layers.
"""

import functools
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tunery.errors import InputError
from tunery_compiler.narrowing.float_model import FloatModel, reads
from tunery_compiler.narrowing.layers import Layer
from tunery_compiler.verification.reference import open_session

Values = dict[str, Any]  # Arrays, or lists of them.


class Piece:
    def __init__(
        self,
        model: FloatModel,
        members: Sequence[onnx.NodeProto],
        results: Sequence[str],
        constants: Iterable[onnx.TensorProto] = (),
    ) -> None:
        self._model, self._members, self._results = model, members, results
        self._constants = list(constants)
        self._session: Any = None
        self._opening = threading.Lock()
        self.reads = list(dict.fromkeys(name for node in members for name in reads(node)))

    def run(self, values: Mapping[str, Any]) -> Values:
        if not self._results:
            return {}
        feed = {name: values[name] for name in self.reads if name in values}
        with self._opening:
            self._session = self._session or self._open(feed)
        return dict(zip(self._results, self._session.run(self._results, feed), strict=True))

    def _open(self, feed: Values) -> Any:
        """The first values tell the inputs' types, which ONNX cannot always infer."""
        outputs = [onnx.ValueInfoProto(name=name) for name in self._results]
        inputs = [_described(*each) for each in feed.items()]
        variant = self._model.variant(self._members, self._constants, inputs, outputs)
        opened = functools.partial(
            open_session,
            self._model.path,
            variant.SerializeToString(),
            keeps_memory=False,
            limit=self._model.loop_limit,
        )
        try:
            return opened()
        except InputError:  # Its optimiser breaks some valid models.
            return opened(optimised=False)


def _described(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        dtype = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype(np.float32))
        return helper.make_tensor_sequence_value_info(name, dtype, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


class PiecewiseModel:
    """Layer n is piece 2n + 1. Only the values that later pieces read are kept."""

    def __init__(self, model: FloatModel, layers: Sequence[Layer], kept: Iterable[str]) -> None:
        starts, runs = {layer.output for layer in layers}, [list[onnx.NodeProto]()]
        for node in model.graph.node:
            if starts.intersection(node.output):
                runs += [node], []
            else:
                runs[-1].append(node)
        self._pieces, self._needed = list[Piece](), list[frozenset[str]]()
        needed = set(kept)
        for members in reversed(runs):
            results = [name for node in members for name in node.output if name in needed]
            self._pieces.insert(0, Piece(model, members, results))
            self._needed.insert(0, frozenset(needed))
            needed = needed.union(self._pieces[0].reads).difference(results)

    def up_to(self, layer: Layer, values: Values) -> Values:
        """From the result of the layer before, or from the model's inputs."""
        return self._run(2 * layer.number, values)

    def through(self, layer: Layer, values: Values) -> Values:
        return self._run(2 * layer.number + 1, values)

    def after(self, layer: Layer, values: Values) -> Values:
        """To the end."""
        for position in range(2 * layer.number + 2, len(self._pieces)):
            values = self._run(position, values)
        return values

    def _run(self, position: int, values: Values) -> Values:
        values = values | self._pieces[position].run(values)
        return {name: each for name, each in values.items() if name in self._needed[position]}
