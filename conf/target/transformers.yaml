name: transformers
