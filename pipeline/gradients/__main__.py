"""`python -m pipeline.gradients`: train a small model under a compressor, and log to MLflow."""

import sys
from functools import partial
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from pydantic import ValidationError

from pipeline import __version__
from pipeline.cli.overrides import resolved
from pipeline.gradients.experiment import Experiment, run_rank
from pipeline.gradients.hook import check_compressor
from pipeline.gradients.training import on_ranks
from pipeline.support import console
from pipeline.support.errors import MachineError, UserError, exit_code_of
from pipeline.support.settings import CONF


def _start(composed: DictConfig) -> None:
    from torch.multiprocessing import ProcessExitedException

    from pipeline.report.tracking import Tracker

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
    Tracker(launch / config.store, config.experiment).check()
    try:
        on_ranks(config.ranks, run_rank, config.model_copy(update=changes))
    except ProcessExitedException as error:
        kind = UserError if error.exit_code == UserError.exit_code else MachineError
        raise kind(f"Rank {error.error_index} stopped, for the reason above.") from None


def _job(composed: DictConfig) -> None:
    if code := exit_code_of(partial(_start, composed)):
        sys.exit(code)


if __name__ == "__main__":
    console.configure()
    if "--version" in sys.argv:
        print(f"bitbudget {__version__}")
    else:
        hydra.main(str(CONF), "gradients", version_base="1.3")(_job)()
