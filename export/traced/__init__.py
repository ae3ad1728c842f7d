"""Exports any forward pass: module swaps, tracing, fusion and translation to ONNX."""
