"""Reads what an ONNX file says about itself, as ONNX Runtime does."""

from pathlib import Path

from tunery.documents.metadata import NO_VERSION, ModelMetadata
from tunery_formats.onnx_without_weights import load_without_weights


def read_metadata(path: Path) -> ModelMetadata:
    model = load_without_weights(path, lambda *_: True)
    return ModelMetadata(
        producer_name=_text(model.producer_name),
        graph_name=_text(model.graph.name),
        domain=_text(model.domain),
        description=_text(model.doc_string),
        graph_description=_text(model.graph.doc_string),
        version=model.model_version if model.HasField("model_version") else NO_VERSION,
        custom_metadata_map={_text(each.key): _text(each.value) for each in model.metadata_props},
    )


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")
