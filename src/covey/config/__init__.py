"""A node's settings, and the folder in which it keeps its files."""
