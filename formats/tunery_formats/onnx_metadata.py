"""Reads what an ONNX file says about itself, and none of its weights."""

from pathlib import Path

import onnx

from tunery.documents.metadata import NO_VERSION, ModelMetadata
from tunery_formats.onnx_tensors import all_tensors
from tunery_formats.onnx_without_weights import load_without_weights


def read_outline(path: Path) -> onnx.ModelProto:
    return load_without_weights(path, lambda *_: True)


def metadata_of(model: onnx.ModelProto) -> ModelMetadata:
    """As ONNX Runtime gives it."""
    return ModelMetadata(
        producer_name=_text(model.producer_name),
        graph_name=_text(model.graph.name),
        domain=_text(model.domain),
        description=_text(model.doc_string),
        graph_description=_text(model.graph.doc_string),
        version=model.model_version if model.HasField("model_version") else NO_VERSION,
        custom_metadata_map={_text(each.key): _text(each.value) for each in model.metadata_props},
    )


def external_locations(model: onnx.ModelProto) -> list[str]:
    external = (t for t in all_tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL)
    return sorted({{e.key: e.value for e in t.external_data}["location"] for t in external})


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
