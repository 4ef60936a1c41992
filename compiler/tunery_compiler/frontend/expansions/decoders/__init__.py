"""What ONNX Runtime's model builder writes for decoders."""
