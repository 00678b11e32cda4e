"""`repeat=RUN_ID`: make an MLflow run's file again, from its logged config and plan."""

from pathlib import Path
from typing import Any

from pipeline.data.places import locate
from pipeline.engine.options import defaults
from pipeline.report.tracking import Tracker
from pipeline.stages.config import Config, parse_config
from pipeline.support.console import log
from pipeline.support.errors import GateError, UserError
from pipeline.support.files import digest, read_json
from pipeline.support.settings import updated


class Repeat:
    def __init__(self, asked: Config) -> None:
        assert asked.repeat
        self.run_id = asked.repeat
        folder = Path(asked.store) / "repeats" / digest(self.run_id)
        tracker = Tracker(Path(asked.store), asked.tracking.experiment)
        tracker.download(self.run_id, ["run.json", "plan.json", "metrics.json"], folder)
        record = read_json(folder / "run.json")
        self._provenance = record["provenance"]
        self._sha256 = read_json(folder / "metrics.json")["sha256"]
        # Only where things lie may differ: the model and the text may have moved.
        places = {
            "model": asked.model.model_dump(exclude_none=True),
            "data": {"path": asked.data.path} if asked.data.path else {},
            "search": {"plan": str(folder / "plan.json")},
            "sensitivity": {"table": None},
            "objective": {"like": None},
            "tracking": asked.tracking.model_dump(),
            **asked.model_dump(include={"output", "store", "store_limit", "cluster"}),
        }
        merged = updated(updated(defaults(), record["config"]), places)
        self.config = parse_config(merged, Path.cwd())

    def check_data(self, sha256: str | None) -> None:
        path = self.config.data.path  # a data set on the hub is known by its name alone
        if path and locate(path) and sha256 != self._provenance["data_sha256"]:
            raise UserError(
                f"{self.config.data.path} is not the text that run {self.run_id} used. Give the "
                "original with data.path."
            )

    def check_result(self, metrics: dict[str, Any]) -> None:
        if metrics["sha256"] != self._sha256:
            raise GateError(
                f"The file follows the plan of run {self.run_id}, but its bytes differ. Rounding "
                "repeats exactly only on the same kind of processor, with the threads and the "
                "versions in that run's report."
            )
        log.info(f"The file has the same bytes as that of run {self.run_id}.")
