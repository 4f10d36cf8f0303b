"""Finding a calibration: running a model on text, layer by layer, and keeping the result."""
