"""Runs a pipeline's stages one shard at a time, and keeps their results. It names no stage and no task."""
