"""Cluster state and the decisions made on it: pure data and functions, no I/O."""
