"""Zenoh sessions, the cluster's certificates, and typed topics and queries."""
