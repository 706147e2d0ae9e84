"""Where a shard's stage runs. The stages and the assets do not know."""
