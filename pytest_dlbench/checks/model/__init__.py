"""The check for deep networks.

Rounding flips a few ReLUs, and the layers after them magnify that, so correct half-precision
gradients can be 90% away from float64. No tolerance on the whole model can work there. So the whole
model is checked in float64 (`gradients`), each layer at the timed precision (`layerwise`), and the
callable that is timed against the model that those two checked (`agreement`).
"""
