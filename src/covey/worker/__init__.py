"""Makes this node's runners and shards match the records."""
