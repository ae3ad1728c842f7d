"""The one checker, for the exporters and the optimiser. It needs no torch."""
