"""covey turns the computers you already own into one AI cluster."""

__version__ = "0.1.0"
