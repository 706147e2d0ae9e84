"""One module for each asset that has a partition for each shard, and `graph`, which joins them for a recipe."""
