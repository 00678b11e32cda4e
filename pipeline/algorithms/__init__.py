"""Rounding, refining and observing, as plain functions on tensors."""
