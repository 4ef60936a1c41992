"""What an ONNX file says about itself."""

from pydantic import BaseModel

NO_VERSION = 2**63 - 1  # What ONNX Runtime gives for a file with no `model_version`.


class ModelMetadata(BaseModel):
    """The fields of ONNX Runtime's `get_modelmeta()`. An MXNet model has the defaults."""

    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = NO_VERSION
    custom_metadata_map: dict[str, str] = {}
