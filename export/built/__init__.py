"""Exports a decoder with a KV cache. It is not traced, but built from a description."""
