"""SmoothQuant: calibration, and the rounding of linear layers to 8 bits."""
