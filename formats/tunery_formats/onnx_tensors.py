"""Finds every tensor of an ONNX model. It follows the schema, so that no place is forgotten."""

import functools
from collections.abc import Iterator

import onnx
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message


def all_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    pending: list[Message] = [model]
    while pending:
        message = pending.pop()
        if isinstance(message, onnx.TensorProto):
            yield message
        for name in _fields_with_tensors(message.DESCRIPTOR):
            value = getattr(message, name)
            if not isinstance(value, Message):
                pending.extend(reversed(value))
            elif message.HasField(name):
                pending.append(value)


@functools.cache
def _fields_with_tensors(kind: Descriptor) -> list[str]:
    fields = (field for field in reversed(kind.fields) if field.message_type)
    return [field.name for field in fields if _may_hold_tensors(field.message_type)]


def _may_hold_tensors(kind: Descriptor) -> bool:
    reached = [kind]
    for each in reached:
        reached += {field.message_type for field in each.fields} - {None, *reached}
    return onnx.TensorProto.DESCRIPTOR in reached
