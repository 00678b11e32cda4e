# Needs target=llamacpp: compressed-tensors cannot store its Conv1D layers.
path: openai-community/gpt2
