"""Bytes to frames: pictures and videos as a viewer shows them, at the size that a recipe asks for."""
