"""ONNX Runtime and its graphs."""
