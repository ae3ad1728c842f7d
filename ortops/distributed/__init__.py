"""Meshes of ranks, and their connection to Gloo or NCCL."""
