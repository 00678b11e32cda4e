name: llamacpp
template: null # a float GGUF of the model, whose metadata, tokenizer and names are kept
converter: null # a folder with llama.cpp's convert_hf_to_gguf.py, which makes the template
split_bytes: null # a larger file is cut into parts of at most this size, such as 20GB
