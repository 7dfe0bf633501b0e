"""The Stage protocol and its implementations."""
