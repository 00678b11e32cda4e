"""What people have on disk besides float safetensors.

Each module turns one `Checkpoint` into another that lists ordinary float tensors, under the names
of a Hugging Face checkpoint, and makes each when it is loaded.
"""
