"""From a source to a plan: reading its rows, dealing them to shards, and saying what a build would do."""
