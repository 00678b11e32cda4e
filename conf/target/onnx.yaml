name: onnx
