"""Frames and text to tensors. `models` is the way in; it imports no torch until a model is loaded."""
