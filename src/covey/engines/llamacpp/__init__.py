"""Stages on unmodified llama.cpp. All of covey's native calls are here."""
