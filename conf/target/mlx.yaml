name: mlx
