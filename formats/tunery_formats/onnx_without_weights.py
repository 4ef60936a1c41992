"""Parses an ONNX file without reading its weights, so that its size costs no memory."""

from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError

# Given a tensor without its data, and the field that has it and its size: can that be left out?
SkipCheck = Callable[[onnx.TensorProto, str, int], bool]

_SMALL = 4096  # A field up to this size is read as it is.
_DEEPEST = 100  # Protobuf's own limit, which it is left to report.
_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
# Where a tensor of each type may have its data, if not in `raw_data`.
TYPED_FIELDS: dict[int, str] = {
    onnx.TensorProto.FLOAT: "float_data",
    onnx.TensorProto.DOUBLE: "double_data",
}
_DATA_FIELDS = ("raw_data", *TYPED_FIELDS.values())


def load_without_weights(path: Path, may_skip: SkipCheck) -> onnx.ModelProto:
    """A tensor whose data is left out gets a last dimension of 0. Raises `DecodeError`."""
    with path.open("rb") as file:
        content = _WeightSkipper(file, may_skip).message(
            onnx.ModelProto.DESCRIPTOR, path.stat().st_size
        )
    return onnx.ModelProto.FromString(content)


class _WeightSkipper:
    def __init__(self, file: BinaryIO, may_skip: SkipCheck) -> None:
        self._file = file
        self._may_skip = may_skip

    def message(self, kind: Descriptor, end: int, depth: int = 0) -> bytes:
        """The one from the file's position to `end`, encoded again."""
        beginning, kept, left_out = self._file.tell(), bytearray(), []
        while (start := self._file.tell()) < end:
            tag = self._varint()
            size, field = self._size(tag % 8), kind.fields_by_number.get(tag // 8)
            after = self._file.tell() + size
            if tag < 8 or after > end:
                raise DecodeError("A field has no number, or ends after its message.")
            if size <= _SMALL or field is None or depth > _DEEPEST:
                kept += self._read(start, after)
            elif field.message_type:
                inner = self.message(field.message_type, after, depth + 1)
                kept += _encoded(tag) + _encoded(len(inner)) + inner
            elif field.name in _DATA_FIELDS:
                left_out.append((field.name, size))
                self._file.seek(after)
            else:
                kept += self._read(start, after)
        if not left_out:
            return bytes(kept)
        tensor = onnx.TensorProto.FromString(bytes(kept))
        has_more = tensor.HasField("raw_data") or tensor.float_data or tensor.double_data
        if has_more or len(left_out) > 1 or not self._may_skip(tensor, *left_out[0]):
            return self._read(beginning, end)
        tensor.dims.append(0)
        return tensor.SerializeToString()

    def _size(self, wire_type: int) -> int:
        """Of what is left of a field, once this has read its varint if it has one."""
        if wire_type in _FIXED_SIZES:
            return _FIXED_SIZES[wire_type]
        if wire_type not in (_VARINT, _SIZED):
            raise DecodeError("A field is of no kind that ONNX uses.")
        number = self._varint()
        return number if wire_type == _SIZED else 0

    def _varint(self) -> int:
        number = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            number |= (byte[0] & 127) << shift
            if byte[0] < 128:
                return number
        raise DecodeError("A number has no end.")

    def _read(self, start: int, end: int) -> bytes:
        self._file.seek(start)
        return self._file.read(end - start)


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
