"""From uploaded files to one ONNX model and its signature. Nothing here uses TVM."""
