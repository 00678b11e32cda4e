"""numba kernels on plain arrays. `reference` holds the plain twin of each."""
