"""What every reader gives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from pipeline.errors import UserError, gist
from pipeline.formats.schemes import Encoded
from pipeline.models.layers import Layer
from pipeline.models.subject import Tensors


@dataclass(frozen=True)
class Stored:
    model: nn.Module  # to be filled
    encoded: Callable[[Layer], Encoded]
    tensor: Tensors
    notes: list[str] = field(default_factory=list)


def stock_model(folder: Path, architecture: str | None = None) -> Any:
    """The empty transformers model that the folder's config describes."""
    from transformers import AutoConfig, GenerationConfig

    from pipeline.models.pretrained import empty_model

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # config validation raises types of its own
        raise UserError(
            f"Cannot read the config in {folder} ({gist(error)}). Export again."
        ) from None
    vars(config).pop("quantization_config", None)
    model = empty_model(config, architecture, folder)
    if (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model
