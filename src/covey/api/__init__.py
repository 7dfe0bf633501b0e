"""The HTTP API. Each dialect is translated at this edge."""
