"""Where a GGUF's template comes from, and how the file is cut."""

from pipeline.support.settings import Size
from pipeline.targets.base import TargetOptions


class LlamaCppOptions(TargetOptions):
    template: str | None = None  # a float GGUF of the model
    converter: str | None = None  # the folder of llama.cpp's convert_hf_to_gguf.py
    split_bytes: Size | None = None  # of one part, at most
