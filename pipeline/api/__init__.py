"""The Python API: any module, no Hydra, and no files unless asked."""
