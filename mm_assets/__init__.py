"""`make` for multimodal training data."""
