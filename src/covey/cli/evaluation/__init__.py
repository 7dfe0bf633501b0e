"""`covey eval`."""
