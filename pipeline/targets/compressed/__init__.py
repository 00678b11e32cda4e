"""compressed-tensors folders, as transformers loads them."""
