"""ONNX Runtime sessions with the library: bindings, CUDA graphs, and the state of the machine."""
