"""The engine for image models, on the pipelines of `diffusers`."""
