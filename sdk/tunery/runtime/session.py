"""A compiled model behind the interface of ONNX Runtime's InferenceSession."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from tunery.arrays import Array
from tunery.documents import InputTensor, ModelMetadata, OpenSize, TensorSpec
from tunery.documents.manifest import BUNDLE
from tunery.documents.tensors import STRING
from tunery.errors import InputError, quoted
from tunery.runtime.model import CompiledModel, load

_ONNX_TYPES = {"float32": "float", "float64": "double"}  # The others have NumPy's names.


class InvalidArgument(InputError, ValueError):
    """Programs catch a ValueError from ONNX Runtime when an input is missing."""


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]


class InferenceSession:
    """It takes an artifact's folder, or a bundle.tar.gz by its path or its bytes.

    Of `sess_options` it reads `intra_op_num_threads`. The artifact's target decides where it runs,
    so `providers` and ONNX Runtime's other options change nothing.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        threads: int | None = None,
        seed: int | None = None,
        **_: object,
    ) -> None:
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        self._model = model = _loaded(path_or_bytes, threads, seed)
        self._dtypes = {spec.name: spec.dtype for spec in model.inputs}
        self._places = {spec.name: place for place, spec in enumerate(model.outputs)}
        self._conversions: dict[int, Callable[[Array], Any]] = {
            place: _objects if spec.dtype == STRING else partial(_maps, model.labels[spec.name])
            for place, spec in enumerate(model.outputs)
            if spec.name in model.labels
        }
        # Some programs ask for these before each call.
        self._inputs = {
            optional: [
                _argument(specs)
                for specs in zip(*model.shape_sets, strict=True)
                if specs[0].optional == optional
            ]
            for optional in (False, True)
        }
        self._outputs = [
            _map_argument(specs[0].name, model.labels[specs[0].name])
            if specs[0].name in model.labels and specs[0].dtype != STRING
            else _argument(specs)
            for specs in zip(*model.output_sets, strict=True)
        ]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, ArrayLike],
        run_options: object = None,
    ) -> list[Any]:
        """The named outputs, or with None all of them. Lists get their input's type."""
        try:
            outputs: list[Any] = self._model.run_to_list(input_feed, self._dtypes)
        except InputError as error:
            raise InvalidArgument(error.code, error.message) from None
        if self._conversions:
            for place, convert in self._conversions.items():
                outputs[place] = convert(outputs[place])
        if not output_names:
            return outputs
        try:
            return [outputs[self._places[name]] for name in output_names]
        except KeyError as error:
            message = f"The model has no output {error}. Its outputs are {quoted(self._places)}."
            raise InvalidArgument("invalid_request", message) from None

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs[False])

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that a call may leave out."""
        return list(self._inputs[True])

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_modelmeta(self) -> ModelMetadata:
        return self._model.manifest.metadata.model_copy(deep=True)

    def get_providers(self) -> list[str]:
        gpu = self._model.manifest.target.gpu
        return ["CUDAExecutionProvider"] * bool(gpu and gpu.api == "cuda") + [
            "CPUExecutionProvider"
        ]


def _loaded(
    source: str | bytes | os.PathLike[str], threads: int | None, seed: int | None
) -> CompiledModel:
    if not isinstance(source, bytes):
        return load(source, threads=threads, seed=seed)
    with tempfile.TemporaryDirectory(prefix="tunery-") as folder:
        Path(folder, BUNDLE).write_bytes(source)
        return load(Path(folder, BUNDLE), threads=threads, seed=seed)


def _argument(specs: Sequence[InputTensor | TensorSpec]) -> NodeArg:
    """`specs` are one tensor's, in each set of shapes. A size in which they differ is None."""
    shapes = [
        [n.name if isinstance(n, OpenSize) else n for n in spec.shape or ()] for spec in specs
    ]
    is_one_rank = len(set(map(len, shapes))) == 1
    axes = map(set, zip(*shapes, strict=True)) if is_one_rank else ()
    shape = [sizes.pop() if len(sizes) == 1 else None for sizes in axes]
    dtype = specs[0].dtype
    return NodeArg(specs[0].name, f"tensor({_ONNX_TYPES.get(dtype, dtype)})", shape)


def _map_argument(name: str, labels: Sequence[int | str]) -> NodeArg:
    keys = STRING if any(isinstance(label, str) for label in labels) else "int64"
    return NodeArg(name, f"seq(map({keys},tensor(float)))", [])


def _objects(strings: Array) -> Array:
    return strings.astype(object)


def _maps(labels: Sequence[int | str], scores: Array) -> list[dict[int | str, float]]:
    """As a ZipMap gives them."""
    return [dict(zip(labels, row, strict=True)) for row in scores.reshape(-1, len(labels)).tolist()]
