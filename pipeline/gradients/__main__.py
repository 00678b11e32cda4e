"""`python -m pipeline.gradients`: train a small model under a compressor, and log to MLflow."""

import sys
from functools import partial
from pathlib import Path
from typing import Any, Literal

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError

from pipeline import console
from pipeline.config import CONF, resolved
from pipeline.errors import UserError, exit_code_of
from pipeline.gradients import workloads
from pipeline.gradients.hook import attach, check_compressor
from pipeline.gradients.training import on_ranks, train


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


def _rank(config: Experiment) -> None:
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


def _start(composed: DictConfig) -> None:
    from torch.multiprocessing import ProcessExitedException

    try:
        config = Experiment.model_validate(resolved(composed))
    except ValidationError as error:
        problems = (f"{problem['loc'][0]}: {problem['msg']}." for problem in error.errors())
        raise UserError(f"{' '.join(problems)} --help lists the keys.") from None
    launch = Path(HydraConfig.get().runtime.cwd)
    text = config.text and launch / config.text
    if (config.workload == "text") != bool(text) or (text and not text.is_file()):
        raise UserError("workload=text needs text=FILE, a file that exists; digits takes none.")
    options = config.options or ({"ratio": 50} if config.compressor == "adaptive" else {})
    check_compressor(config.compressor, options)
    changes = {"text": text, "store": launch / config.store, "options": options}
    try:
        on_ranks(config.ranks, _rank, config.model_copy(update=changes))
    except ProcessExitedException as error:
        raise UserError(f"Rank {error.error_index} stopped, for the reason above.") from None


def _job(composed: DictConfig) -> None:
    if code := exit_code_of(partial(_start, composed)):
        sys.exit(code)


if __name__ == "__main__":
    console.configure()
    hydra.main(str(CONF), "gradients", version_base="1.3")(_job)()
