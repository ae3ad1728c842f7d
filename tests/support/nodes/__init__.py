"""Seeded hand-built nodes of every op, right and wrong. Without torch, which is slow under a sanitizer."""
