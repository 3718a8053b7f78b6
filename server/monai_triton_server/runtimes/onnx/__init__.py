"""ONNX, for Triton's ONNX Runtime backend."""
