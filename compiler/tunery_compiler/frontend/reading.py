"""Reads an ONNX file as it is. External data stays on disk."""

from pathlib import Path

import onnx
import onnx_ir as ir


def read_model(path: Path) -> ir.Model:
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    for value in (*proto.graph.output, *proto.graph.value_info):
        if value.type.sequence_type.elem_type.HasField("map_type"):
            value.ClearField("type")  # That of a ZipMap's result, which `onnx_ir` cannot hold.
    model = ir.from_proto(proto)
    ir.external_data.set_base_dir(model.graph, path.absolute().parent)
    return model
