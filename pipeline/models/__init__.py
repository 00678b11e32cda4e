"""Finding a model and its layers, and the passes that run it a block at a time."""
