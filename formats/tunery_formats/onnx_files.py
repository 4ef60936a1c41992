"""Finds the ONNX model among uploaded files, checks that it is whole, and reads its signature."""

from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import onnx
from google.protobuf.message import DecodeError

from tunery.errors import InputError, last_line, quoted
from tunery.types import TensorSpec
from tunery_formats.sniffing import describe_unreadable
from tunery_formats.uploads import MAIN_FILE, ModelContents, Upload

_Finder = Callable[[PurePosixPath], list[Path]]  # The files that a location may mean.

_INTERFACE_DTYPES = {
    onnx.TensorProto.DataType.Value(onnx_name): name
    for onnx_name, name in [
        ("FLOAT", "float32"),
        ("DOUBLE", "float64"),
        ("FLOAT16", "float16"),
        ("BOOL", "bool"),
        *(
            (f"{s}INT{bits}", f"{s.lower()}int{bits}")
            for s in ("", "U")
            for bits in (8, 16, 32, 64)
        ),
    ]
}


def read_onnx(uploads: list[Upload]) -> ModelContents:
    def find(location: PurePosixPath) -> list[Path]:
        return [u.path for u in uploads if PurePosixPath(u.name).name == location.name]

    return _read(_main_file(uploads), find)


def read_onnx_in_place(path: Path) -> ModelContents:
    """A model of this machine's own, whose external data lies where it says."""

    def find(location: PurePosixPath) -> list[Path]:
        return [file for file in [path.parent / location] if file.is_file()]

    try:
        return _read(Upload(name=str(path), path=path), find)
    except OSError as error:
        raise InputError("unreadable_file", f"Cannot read {path}: {error.strerror}.") from error


def _read(main: Upload, find: _Finder) -> ModelContents:
    model = _parse(main)
    graph = model.graph
    _check_connected(graph, main.name)
    files = {MAIN_FILE: main.path}
    for tensor in _tensors(graph):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location, path = _external_file(tensor, find)
            files[location] = path
        else:
            _check_inline_data(tensor, main.name)
    # Old exporters list the weights as inputs too.
    weights = {tensor.name for tensor in graph.initializer}
    return ModelContents(
        format="onnx",
        files=files,
        inputs=[_spec(value) for value in graph.input if value.name not in weights],
        outputs=[_spec(value) for value in graph.output],
    )


def _main_file(uploads: list[Upload]) -> Upload:
    models = [upload for upload in uploads if upload.name.lower().endswith(".onnx")] or uploads
    if len(models) != 1:
        raise InputError(
            "invalid_model",
            f"Cannot tell which of {quoted(upload.name for upload in models)} is the model. "
            "Send exactly one file named *.onnx, with its external data if it has any.",
        )
    return models[0]


def _parse(upload: Upload) -> onnx.ModelProto:
    try:
        model = onnx.ModelProto.FromString(upload.path.read_bytes())
    except DecodeError:
        model = onnx.ModelProto()
    # A file cut between two fields still parses. The opsets follow the graph.
    if not (model.ir_version and model.graph.output and model.opset_import):
        raise InputError("invalid_model", f"{upload.name!r} is {describe_unreadable(upload.path)}.")
    return model


def _check_connected(graph: onnx.GraphProto, name: str) -> None:
    defined = {"", *(value.name for value in graph.input)}
    defined.update(tensor.name for tensor in graph.initializer)
    defined.update(tensor.values.name for tensor in graph.sparse_initializer)
    defined.update(output for node in graph.node for output in node.output)
    used = {value.name for value in graph.output}
    used.update(tensor for node in graph.node for tensor in node.input)
    if missing := sorted(used - defined, key=str):
        raise InputError(
            "invalid_model",
            f"{name!r} is incomplete: nothing in it produces {quoted(missing[:5])}. "
            "Export the model again.",
        )


def _tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            yield from attribute.tensors
            for subgraph in (attribute.g, *attribute.graphs):
                yield from _tensors(subgraph)


def _check_inline_data(tensor: onnx.TensorProto, name: str) -> None:
    try:
        onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            "invalid_model",
            f"{name!r} is damaged: tensor {tensor.name!r} does not hold the data that it declares "
            f"({last_line(error)}). Export the model again.",
        ) from error


def _external_file(tensor: onnx.TensorProto, find: _Finder) -> tuple[str, Path]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = PurePosixPath(entries.get("location", ""))
    extent = [entries.get("offset", "0"), entries.get("length", "0")]
    if (
        location.is_absolute()
        or ".." in location.parts
        or location.name in ("", MAIN_FILE)
        or not all(number.isdecimal() for number in extent)
    ):
        raise InputError(
            "invalid_model",
            f"Tensor {tensor.name!r} keeps its data at {str(location)!r}, which is no place inside "
            "the model's folder. Save the model again, with its data beside it.",
        )
    matches = find(location)
    if len(matches) != 1:
        raise InputError(
            "incomplete_model",
            f"The model keeps its weights in {str(location)!r}. Send that file with it, once.",
        )
    needed, size = sum(map(int, extent)), matches[0].stat().st_size
    if size < needed:
        raise InputError(
            "incomplete_model",
            f"{location.name!r} is cut off: it has {size} bytes, and tensor {tensor.name!r} "
            f"ends at byte {needed}. Copy or export it again.",
        )
    return str(location), matches[0]


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    tensor = value.type.tensor_type
    if tensor.elem_type not in _INTERFACE_DTYPES:
        raise InputError(
            "unsupported_type",
            f"{value.name!r} is not a tensor of a supported type. A model's inputs and outputs "
            f"can be {', '.join(_INTERFACE_DTYPES.values())}.",
        )
    # Some exporters write an open dimension as -1.
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return TensorSpec(
        name=value.name,
        dtype=_INTERFACE_DTYPES[tensor.elem_type],
        shape=shape if tensor.HasField("shape") else None,
    )
