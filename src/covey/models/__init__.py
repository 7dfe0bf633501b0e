"""Model sources, formats, slicing and the shard store."""
