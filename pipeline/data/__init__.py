"""Rows of tokens to calibrate on: from a text file, or sampled from the model."""
