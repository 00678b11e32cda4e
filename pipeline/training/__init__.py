"""Quantization-aware training: simulate a plan, train under it, export what was simulated."""
