"""vLLM, which takes some compressed-tensors folders."""
