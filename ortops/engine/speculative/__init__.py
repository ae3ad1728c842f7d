"""Speculative decoding. docs/speculative.md describes a round."""
