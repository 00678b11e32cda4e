"""Benchmarks beside peers: the source of every figure in the docs."""
