"""The other tasks, recovery by training, and adjusting to live inputs."""

import inspect
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pipeline
from experiments.bench import Bench, Record, arguments, job_with, show
from pipeline.formats.registry import parse_scheme
from pipeline.gradients import workloads
from pipeline.models.tasks import Classification
from pipeline.support import console
from pipeline.support.files import read_json


def task(bench: Bench, name: str) -> Record:
    """At the size of the uniform 4-bit file. Stand-in examples give agreement, not accuracy."""
    overrides = [f"+model={name}", "search.trials=0"]
    job = job_with([*overrides, f"store={bench.work / 'store'}"])
    size = job.target.file_bytes(job.choices.nearest_to(parse_scheme("int4-g64-asym")))
    bench.compress(name, *overrides, f"objective.max_bytes={size}", model=False)
    metrics = read_json(bench.folder / name / "metrics.json")
    figures = ("bytes", "kl", "top1")
    uniform = {f"uniform {key}": metrics["uniform"][key] for key in ("scheme", *figures)}
    return {key: metrics[key] for key in figures} | uniform


def recovery(bench: Bench) -> Record:
    """A small byte transformer is trained on the text, rounded, and distilled under its plan."""
    torch.manual_seed(0)
    work = workloads.text(bench.args.calibration)
    (inputs, labels), optimizer = work.train, work.optimizer(work.model.parameters())
    draws = torch.randint(len(inputs), (1000, work.batch))
    for rows in draws:
        optimizer.zero_grad()
        work.loss(work.model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    data, held, kls = [inputs[rows] for rows in draws], work.validation[0], {}
    for scheme in ("int2-channel-asym", "int3-channel-asym"):
        options = {"schemes": scheme, "skip": "places", "task": "classification"}
        result = pipeline.compress(work.model, data, max_batches=40, **options)
        student = pipeline.simulate(result)
        pipeline.distil(student, data, bench.args.steps)
        with torch.no_grad():
            before, after = (
                float(Classification().divergence(work.model(held), model(held)).mean())
                for model in (result.model, pipeline.export(student).model)
            )
        kls[scheme] = {"KL rounded": before, "trained": after, "recovered": 1 - after / before}
    return kls


def adjusting(bench: Bench, rows: int = 20, length: int = 256) -> Record:
    """The code is Python's own `inspect` module. A fifth of each text is held out."""
    tokenizer = AutoTokenizer.from_pretrained(bench.args.model)

    def batches(text: str) -> Any:
        ids = tokenizer(text[:100_000], verbose=False).input_ids
        return torch.tensor(ids[: rows * length]).view(rows, 1, length).unbind()

    model = AutoModelForCausalLM.from_pretrained(bench.args.model)
    prose, code = bench.args.calibration.read_text("utf-8"), inspect.getsource(inspect)
    schemes = [f"int{bits}-g64-asym" for bits in (3, 4, 5, 6)]
    adjusted = pipeline.adjust(
        pipeline.compress(model, batches(prose), bits=4.5, schemes=schemes), batches(code)
    )
    kl = {"KL on code before": adjusted.metrics["before"]["kl"], "after": adjusted.metrics["kl"]}
    return kl | {"layers rounded again": len(adjusted.changed), "layers": len(adjusted.plan.layers)}


def main() -> None:
    parser = arguments(__doc__, scored=False)
    parser.add_argument("--steps", type=int, default=400, help="of distillation")
    bench = Bench(parser.parse_args(), "any-model")
    console.configure()
    show(
        {
            name: bench.step(name, partial(task, bench, name))
            for name in ("bert", "t5", "resnet", "vit")
        }
    )
    show(bench.step("recovery", partial(recovery, bench)))
    show([bench.step("adjusting", partial(adjusting, bench))])


if __name__ == "__main__":
    main()
