"""What each rank of `python -m pipeline.gradients` does. A new process cannot import `__main__`."""

import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt

from pipeline.gradients import workloads
from pipeline.gradients.hook import attach
from pipeline.gradients.training import train
from pipeline.support import console
from pipeline.support.errors import exit_code_of


class Experiment(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    workload: Literal["digits", "text"]
    text: Path | None
    compressor: str
    options: dict[str, Any]
    error_feedback: bool
    warmup_steps: NonNegativeInt
    ranks: PositiveInt
    steps: PositiveInt
    points: PositiveInt
    seed: NonNegativeInt
    store: Path
    experiment: str


def run_rank(config: Experiment) -> None:
    console.configure()
    if code := exit_code_of(partial(_train, config)):
        sys.exit(code)


def _train(config: Experiment) -> None:
    import pandas as pd
    import torch.distributed as dist

    from pipeline.report.tracking import Tracker

    def hook(model: Any) -> Any:
        shared = config.model_dump(include={"error_feedback", "warmup_steps", "seed"})
        return attach(model, config.compressor, **shared, **config.options).statistics

    make = partial(workloads.text, config.text) if config.text else workloads.digits
    curve = train(make, hook, config.steps, config.seed, config.points)
    if dist.get_rank() == 0:
        columns = ["step", "train_seconds", "validation_loss", "accuracy", "ratio", "error"]
        print(pd.DataFrame(curve)[columns].to_string(index=False))
        tracker = Tracker(config.store, config.experiment)
        name = f"{config.workload} {config.compressor}"
        run_id = tracker.log_curve(name, config.model_dump(mode="json"), curve)
        print(f"MLflow run {run_id}. {tracker.how_to_open()}")
