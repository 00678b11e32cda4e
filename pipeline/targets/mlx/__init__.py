"""mlx-lm and its folders."""
