# The machine at hand: its first NVIDIA card and the host beside it, or else its own memory.
name: this machine
memory_mb: this
