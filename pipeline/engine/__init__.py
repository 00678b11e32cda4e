"""The five steps as functions on plain values, and the one chain that takes them in order."""
