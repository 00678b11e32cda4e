"""A vision-language model's processor, which turns a chat with pictures into the model's inputs."""

from typing import Any
from unittest.mock import patch

from transformers import AutoProcessor, BaseImageProcessor, ProcessorMixin
from transformers.processing_utils import MODALITY_TO_BASE_CLASS_MAPPING

from pipeline.models.checkpoint import TORCHVISION, Checkpoint, load_image_processor, load_tokenizer
from pipeline.support.errors import UserError, gist


def load_processor(checkpoint: Checkpoint) -> Any:
    """Its part for videos is a stand-in, since the real one needs torchvision and we read none."""
    parts: dict[str, Any] = {
        "tokenizer": load_tokenizer(checkpoint),
        "image_processor": load_image_processor(checkpoint),
        "video_processor": BaseImageProcessor(num_frames=None, fps=None),
    }
    remedy = "Save the model's processor into its folder."
    try:
        # Without torchvision, transformers cannot even find the class that it checks that part by.
        with patch.dict(MODALITY_TO_BASE_CLASS_MAPPING, video_processor="BaseImageProcessor"):
            processor = AutoProcessor.from_pretrained(
                checkpoint.folder, trust_remote_code=False, **parts
            )
    except Exception as error:  # each processor has demands of its own
        raise UserError(
            f"Cannot load the processor of {checkpoint.name} ({gist(error)}). {remedy} "
            + TORCHVISION
        ) from None
    if not (isinstance(processor, ProcessorMixin) and processor.chat_template):
        raise UserError(f"{checkpoint.name} has no processor with a chat template. {remedy}")
    return processor
