"""Running figures of a hook."""

import math
from dataclasses import dataclass


@dataclass
class Statistics:
    steps: int = 0
    skipped_steps: int = 0  # with inf or NaN on some rank
    raw_bytes: int = 0  # what plain DDP would have handed to its collectives
    sent_bytes: int = 0  # what this rank did, with indices, scales and control messages
    seconds: float = 0.0  # compressing, waiting and decompressing
    squared_error: float = 0.0  # between each gradient and what this rank sent for it
    squared_norm: float = 0.0

    @property
    def ratio(self) -> float:
        return self.raw_bytes / self.sent_bytes if self.sent_bytes else 1.0

    @property
    def error(self) -> float:
        """Relative. Error feedback sends it later, so under it this is delay and not loss."""
        return math.sqrt(self.squared_error / self.squared_norm) if self.squared_norm else 0.0

    def summary(self) -> dict[str, float]:
        counts = {name: value for name, value in vars(self).items() if "squared" not in name}
        return {"ratio": self.ratio, "error": self.error, **counts}

    def reset(self) -> None:
        vars(self).update(vars(Statistics()))
