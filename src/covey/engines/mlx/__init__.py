"""The engine for MLX checkpoints, on mlx-lm's models and caches."""
