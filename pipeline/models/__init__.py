"""A model: its checkpoint, its layers and blocks, its task, and a copy of it that runs."""
