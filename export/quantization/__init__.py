"""Calibration, and the rounding of linear layers and experts to 8 or 4 bits."""
