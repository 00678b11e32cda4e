"""What vLLM will run on."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from pipeline.targets.base import TargetOptions


class VllmOptions(TargetOptions):
    tensor_parallel: PositiveInt = 1
    device: Literal["gpu", "cpu"] = "gpu"
    capability: PositiveFloat | None = None  # of the GPU, such as 8.9
    version: str | None = None  # of vLLM
