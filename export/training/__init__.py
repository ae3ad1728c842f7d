"""Exports a loss and its gradients as one graph."""
