"""Memory, processors and GPUs."""
