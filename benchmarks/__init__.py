"""covey beside llama.cpp's server and RPC mode. Run with `make bench`."""
