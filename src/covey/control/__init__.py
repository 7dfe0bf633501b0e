"""A node's part in the cluster: its view of the others, finding and placing models, and routing requests."""
