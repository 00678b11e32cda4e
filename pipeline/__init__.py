"""bitbudget: the most faithful model that fits a budget. Run it with `python -m pipeline`.

The names below are imported on first use, so that the command starts without torch.
"""

import importlib
from typing import Any

__version__ = "0.2.0"

_MODULES = {"gradients": "pipeline.gradients"}
_NAMES = {
    "Calibrator": "pipeline.models.calibrator",
    "Observer": "pipeline.algorithms.observers",
    "Plan": "pipeline.allocate.plan",
    "Result": "pipeline.api.result",
    "Sign": "pipeline.api.simulation",
    **dict.fromkeys(("UserError", "GateError"), "pipeline.support.errors"),
    "Backend": "pipeline.runtime.backend",
    "fake_quantize": "pipeline.algorithms.fake",
    "compress": "pipeline.api.compression",
    "adjust": "pipeline.api.adjustment",
    **dict.fromkeys(("simulate", "distil", "export"), "pipeline.api.training"),
    **dict.fromkeys(("load", "is_quantized", "quantization_info"), "pipeline.runtime.loading"),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(_MODULES[name])
    if name in _NAMES:
        return getattr(importlib.import_module(_NAMES[name]), name)
    raise AttributeError(f"module 'pipeline' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_MODULES, *_NAMES]
