"""One module for each asset, each a plain function of recipe, shard and encoder, and the records that they keep."""
