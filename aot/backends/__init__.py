"""Compiling: a program traced, handed to Inductor, ONNX or TensorRT, and kept by its key."""
