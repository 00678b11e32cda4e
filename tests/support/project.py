"""The product's ways in, on a tiny model."""

import json
import subprocess
import sys

from pipeline.cli.overrides import config_from
from pipeline.cli.run import find_model, prepare, run_job
from pipeline.engine import estimates, steps
from pipeline.engine.chain import run_chain
from pipeline.stages.inputs import job_of

SMALL = ("data.samples=12", "data.length=48", "data.search_samples=4", "data.report_samples=4")
SAME_EVERYWHERE = ("search.trials=0", "calibrate.precision=fp32", "evaluate.speed=false")


class Project:
    """A tiny model, a text and a store, with the product's ways in."""

    def __init__(self, model, text, store, output):
        self.model, self.text, self.store, self.output = model, text, store, output

    def overrides(self, *extra):
        places = {"model.path": self.model, "data.path": self.text}
        places |= {"store": self.store, "output": self.output}
        words = [*(f"{key}={path}" for key, path in places.items()), *SMALL, *SAME_EVERYWHERE]
        return list({word.partition("=")[0]: word for word in (*words, *extra)}.values())

    def config(self, *extra):
        return config_from(self.overrides(*extra))

    def open(self, *extra):
        config = self.config(*extra)
        return job_of(config, find_model(config))

    def calibrated(self, *extra):
        return steps.calibrate_step(self.open(*extra))

    def stages(self, last, *extra):
        """Each stage's folder in the store. The output folder is not written."""
        config = self.config(*extra)
        return run_chain(prepare(config, find_model(config)), last)[0].folders

    def streaming_limit(self, *extra):
        """A limit just below what the model needs whole."""
        job = self.open(*extra)
        return f"memory.limit={estimates.memory_bytes(job.model, job.work, False) - 1}"

    def compress(self, *extra):
        run_job(self.config(*extra))
        return self.read("metrics.json") if (self.output / "metrics.json").exists() else None

    def read(self, name):
        return json.loads((self.output / name).read_text("utf-8"))

    def argv(self, *extra, flags=()):
        return [sys.executable, "-m", "pipeline", *flags, *self.overrides(*extra)]

    def command(self, *extra, flags=(), **options):
        argv = self.argv(*extra, flags=flags)
        return subprocess.run(argv, capture_output=True, text=True, **options)
