"""From built shards to a published version, and which versions stay."""
