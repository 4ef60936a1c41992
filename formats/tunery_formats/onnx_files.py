"""Checks that an ONNX model is whole, finds its external data, and reads its signature."""

import math
import unicodedata
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path, PurePosixPath

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tunery.documents import TensorSpec
from tunery.documents.tensors import STRING
from tunery.errors import InputError, last_line, quoted
from tunery_common.limits import Limits
from tunery_formats.graph_size import check_graph_size
from tunery_formats.onnx_tensors import all_tensors
from tunery_formats.onnx_without_weights import TYPED_FIELDS, load_without_weights
from tunery_formats.sniffing import ONNX_START, describe_placeholder, describe_unreadable, start_of
from tunery_formats.uploads import MAIN_FILE, SYMBOL_FILE, ModelContents, Upload

_Finder = Callable[[PurePosixPath], list[Path]]  # The files that a location may mean.

ML, ZIP_MAP = "ai.onnx.ml", "ZipMap"

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES: dict[int, str] = {
    onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name)): name
    for name in ("float32", "float64", "float16", "bool", *_INTEGERS)
}


def read_onnx(main: Upload, companions: list[Upload], limits: Limits) -> ModelContents:
    # An upload loses folders, and file systems change the case and the form of letters.
    keys: list[Callable[[PurePosixPath], str]] = [
        str,
        lambda path: _plain(str(path)),
        lambda path: path.name,
        lambda path: _plain(path.name),
    ]
    found: dict[tuple[int, str], list[Path]] = defaultdict(list)
    for file in companions:
        for rank, key in enumerate(keys):
            found[rank, key(PurePosixPath(file.name))].append(file.path)

    def find(location: PurePosixPath) -> list[Path]:
        wanted = PurePosixPath(main.name).parent / location
        return next(filter(None, (found[rank, key(wanted)] for rank, key in enumerate(keys))), [])

    return _read(main, find, limits)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def read_onnx_in_place(path: Path) -> ModelContents:
    """A model of this machine's own, whose external data lies where it says."""

    def find(location: PurePosixPath) -> list[Path]:
        return [file for file in [path.parent / location] if file.is_file()]

    return _read(Upload(name=str(path), path=path), find, None)


def _read(main: Upload, find: _Finder, limits: Limits | None) -> ModelContents:
    model = _parse(main, limits)
    if limits:
        check_graph_size(model, main.name, limits)
    graph = model.graph
    _check_connected(graph, main.name)
    files = {MAIN_FILE: main.path}
    for tensor in all_tensors(model):
        _check_size(tensor, limits)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            location, path = _external_file(tensor, find)
            files[location] = path
        else:
            _check_inline_data(tensor, main.name)
    _check_distinct(files)
    # Old exporters list the weights as inputs too.
    weights = {tensor.name: tensor for tensor in graph.initializer}
    with_defaults = (value for value in graph.input if value.name in weights)
    return ModelContents(
        name=main.name,
        format="onnx",
        files=files,
        inputs=[_spec(value) for value in graph.input if value.name not in weights],
        outputs=[_output_spec(value, model) for value in graph.output],
        optional_inputs=[
            _spec(value)
            for value in with_defaults
            if value.type.tensor_type.elem_type == weights[value.name].data_type in DTYPES
        ],
    )


def _parse(upload: Upload, limits: Limits | None) -> onnx.ModelProto:
    def is_whole(tensor: onnx.TensorProto, field: str, size: int) -> bool:
        _check_size(tensor, limits)
        is_its_field = field in ("raw_data", TYPED_FIELDS.get(tensor.data_type))
        is_plain = tensor.data_location == onnx.TensorProto.DEFAULT and min([0, *tensor.dims]) == 0
        return is_its_field and is_plain and size == _least_size(tensor)

    try:
        model = load_without_weights(upload.path, is_whole)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            message = f"{upload.name!r} nests branches and loops deeper than ONNX can be read."
            raise InputError("limit_exceeded", message) from error
        model = onnx.ModelProto()
    # A file cut between two fields still parses. The opsets follow the graph.
    if not (model.ir_version and model.graph.output and model.opset_import):
        if start_of(upload.path).startswith(ONNX_START):
            otherwise = "an ONNX model that is cut off or damaged. Copy or export it again"
        else:
            otherwise = "not an ONNX model, nor an MXNet symbol. Export the model to ONNX"
        description = describe_unreadable(upload.path, otherwise)
        raise InputError("invalid_model", f"{upload.name!r} is {description}.")
    if upload.path.stat().st_size > onnx.checker.MAXIMUM_PROTOBUF:
        message = f"{upload.name!r} is past the 2 GiB of an ONNX file. Save it with external data."
        raise InputError("invalid_model", message)
    return model


def _check_size(tensor: onnx.TensorProto, limits: Limits | None) -> None:
    if limits and tensor.data_type in DTYPES:
        limits.check_tensor(tensor.name, tensor.dims, np.dtype(DTYPES[tensor.data_type]).itemsize)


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
    # Protobuf gives bytes for a string that is not UTF-8.
    entries = {e.key: e.value if isinstance(e.value, str) else "" for e in tensor.external_data}
    location = PurePosixPath(entries.get("location", ""))
    extent = [entries.get("offset", "0"), entries.get("length", "0")]
    if (
        location.is_absolute()
        or ".." in location.parts
        or location.name == ""
        or location.parts[0] in (MAIN_FILE, SYMBOL_FILE)
        or "\0" in str(location)
        or not all(number.isdecimal() and len(number) < 20 for number in extent)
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
    offset, length = map(int, extent)
    needed, size = offset + max(length, _least_size(tensor)), matches[0].stat().st_size
    if needed and (placeholder := describe_placeholder(matches[0])):
        raise InputError("incomplete_model", f"{location.name!r} is {placeholder}.")
    if size < needed:
        raise InputError(
            "incomplete_model",
            f"{location.name!r} is cut off: it has {size} bytes, and tensor {tensor.name!r} "
            f"ends at byte {needed}. Copy or export it again.",
        )
    return str(location), matches[0]


def _least_size(tensor: onnx.TensorProto) -> int:
    """In bytes. The other types may pack several elements into one."""
    dtype = DTYPES.get(tensor.data_type)
    return math.prod(tensor.dims) * np.dtype(dtype).itemsize if dtype else 0


def _check_distinct(files: dict[str, Path]) -> None:
    locations: dict[Path, str] = {}
    for location, path in files.items():
        if (other := locations.setdefault(path, location)) != location:
            raise InputError(
                "incomplete_model",
                f"The model keeps weights in both {other!r} and {location!r}, and one file was "
                "sent for the two. Send the model's folder as an archive.",
            )


def _output_spec(value: onnx.ValueInfoProto, model: onnx.ModelProto) -> TensorSpec:
    """A classifier may give labels too: as strings, or as a ZipMap's keys to its scores."""
    if all(opset.domain != ML for opset in model.opset_import):
        return _spec(value)
    if value.type.HasField("tensor_type"):
        return _spec(value, {**DTYPES, onnx.TensorProto.STRING: STRING})
    for node in model.graph.node:
        if value.name in node.output and (node.domain, node.op_type) == (ML, ZIP_MAP):
            count = sum(len(each.ints) + len(each.strings) for each in node.attribute)
            scores = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, count])
            value.type.CopyFrom(scores)
    return _spec(value)


def _spec(value: onnx.ValueInfoProto, dtypes: dict[int, str] = DTYPES) -> TensorSpec:
    tensor = value.type.tensor_type
    if not all(isinstance(t, str) for t in (value.name, *(d.dim_param for d in tensor.shape.dim))):
        message = f"The model is damaged: the names of {value.name!r} are not text."
        raise InputError("invalid_model", message)
    if tensor.elem_type not in dtypes:
        names = {code: name.lower() for name, code in onnx.TensorProto.DataType.items() if code}
        kind = names.get(tensor.elem_type, value.type.WhichOneof("value") or "unknown")
        raise InputError(
            "unsupported_type",
            f"{value.name!r} is not a tensor of a supported type ({kind}). A model's inputs and "
            f"outputs can be {', '.join(DTYPES.values())}.",
        )
    # Some exporters write an open dimension as -1.
    shape: list[int | str | None] = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return TensorSpec(
        name=value.name,
        dtype=dtypes[tensor.elem_type],
        shape=shape if tensor.HasField("shape") else None,
    )
