"""File names, as the hub and `llama-cli -hf` read them: the last word is the preset's label."""

import re
from pathlib import Path

import gguf

from pipeline.targets.gguf_container import Container

_LABEL = r"B?F(16|32)|[IT]?Q\d_\w+|MXFP4(_MOE)?|NVFP4"
# `llama-cli -hf` takes a file with one of these in its name for something other than a model.
_OTHER_FILES = r"mmproj|imatrix|(mtp|eagle3|dflash|dspark)(?=-|$)"


def unlabelled(stem: str) -> str:
    """Without the words that would be taken for a label of the file."""
    stem = re.sub(rf"(?i)(^|[-._])({_LABEL})(?=$|[-.])", "", stem).strip(".-")
    return re.sub(_OTHER_FILES, lambda word: word[0].upper(), stem) or "model"


def size_stem(name: str) -> str:
    """What the names of a file's parts have in common."""
    return re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", name)


def label_of(path: Path) -> str:
    """Such as Q4_K_M, for a file whose commonest type is Q4_K."""
    preset = gguf.LlamaFileType(Container(path).field(gguf.Keys.General.FILE_TYPE))
    return preset.name.partition("_")[2]
