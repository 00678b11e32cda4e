"""Run compressed models packed: modules, the fused decoding step, and a graph backend."""
