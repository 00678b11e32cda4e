"""Fill the output folder from the store, and hand the findings to MLflow."""

import glob
from collections.abc import Sequence
from pathlib import Path

from pipeline.engine.chain import Results
from pipeline.engine.job import Job
from pipeline.engine.quantize import RECORDED_PLAN
from pipeline.engine.steps import PLAN, STATISTICS, TABLE
from pipeline.report import page, summary
from pipeline.report.findings import Findings
from pipeline.report.tracking import Tracker
from pipeline.stages import publication, release
from pipeline.stages.config import Config
from pipeline.stages.findings import CommandFor, gather_findings
from pipeline.stages.publication import FAILED, METRICS, REPORT, REPORTS, UNCHECKED
from pipeline.support import manifest
from pipeline.support.errors import UserError
from pipeline.support.files import json_text
from pipeline.targets.foreign import weight_files


def check(config: Config, job: Job) -> None:
    """Before any work: writing must destroy nothing but an earlier run's output."""
    assert job.model.checkpoint
    folder, export = Path(config.output), Path(config.output) / job.target.file
    for source in job.model.checkpoint.places:
        if source == folder or any(
            path.is_relative_to(export) for path in (source, job.cache.root)
        ):
            raise UserError(
                f"output={folder} would overwrite the model or the store. Choose another."
            )
    if job.like and manifest.written(folder) & set(weight_files(job.like)):
        raise UserError(f"This run would replace objective.like={job.like}. Choose another output.")
    aside = None
    if job.limits.quality_nats is not None:
        aside = FAILED if config.stop_after == "evaluate" else UNCHECKED
    publication.check(folder, _patterns(config, job), aside, _kept(config, job))


def _patterns(config: Config, job: Job) -> list[str]:
    """Globs for all that a run may write."""
    if config.lists_sizes:
        return [*release.patterns(config, job), f"{REPORTS}/*bpw/*"]
    if (last := config.stop_after) == "calibrate":
        return [STATISTICS]
    patterns = [TABLE]
    if last != "sensitivity":
        patterns += [PLAN, "frontier/[0-9][0-9]*.json"] if config.search.frontier else [PLAN]
    if last == "evaluate":
        patterns += [REPORT, METRICS]
    if last not in ("quantize", "evaluate"):
        return patterns
    if not release.is_own_folder(config, job):
        return [*patterns, *release.patterns(config, job)]
    assert job.model.checkpoint
    inside = [glob.escape(file.name) for file in job.model.checkpoint.companions]
    inside += ["config.json", RECORDED_PLAN, "*.safetensors*", "**/*.onnx*"]
    ours = manifest.record(Path(config.output), "run")
    if not any(name.startswith(f"{job.target.file}/") for name in ours):
        inside.append("[!.]*")  # the folder is the user's, and would be published with the model
    return [*patterns, *(f"{job.target.file}/{name}" for name in inside)]


def _kept(config: Config, job: Job) -> list[Path]:
    assert job.model.checkpoint
    read = (*job.model.checkpoint.places, config.sensitivity.table, config.search.plan)
    return publication.inputs_to_keep(Path(config.output), read)


def _made(config: Config, results: Results) -> dict[str, Path | str]:
    """The files of the steps before quantize that were taken."""
    names = {"sensitivity": [TABLE], "search": [PLAN, "frontier"]}
    if config.stop_after == "calibrate":
        names = {"calibrate": [STATISTICS]}
    return {
        path.name: path
        for step, folder in results.folders.items()
        for pattern in names.get(step, [])
        for path in folder.glob(pattern)
    }


def publish_unfinished(config: Config, results: Results) -> Path:
    """After `stop_after`. Returns the folder that was written."""
    aside = None if results.job.limits.quality_nats is None else UNCHECKED
    contents, kept = _made(config, results), _kept(config, results.job)
    if "quantize" in results.folders:
        export = release.files_of(config, results, *release.labels([results]))
        contents |= release.contents(config, [results], [export])
    return publication.publish(Path(config.output), contents, kept, aside)


def conclude(
    config: Config, everything: Sequence[Results], command_for: CommandFor
) -> tuple[list[Findings], Path, str]:
    """Write the output folder. Also returns where the result went, and what was printed."""
    job, labels = everything[0].job, release.labels(everything)
    exports = [release.files_of(config, *size) for size in zip(everything, labels, strict=True)]
    sizes = [
        release.renamed(gather_findings(config, results, command_for), export)
        for results, export in zip(everything, exports, strict=True)
    ]
    contents, named = release.contents(config, everything, exports), dict[str, Findings]()
    for results, findings, label in zip(everything, sizes, labels, strict=True):
        if named.setdefault(findings.metrics["file"], findings) is not findings:
            continue  # a smaller budget gave the same file
        place = f"{REPORTS}/{label}/" if config.lists_sizes else ""
        contents[place + PLAN] = results.folders["search"] / PLAN
        contents[place + REPORT] = page.render(findings)
        contents[place + METRICS] = json_text(findings.metrics)
    contents |= release.cards(config, job, named)
    if not config.lists_sizes:
        contents |= _made(config, everything[0])
    passed = all(findings.metrics["gate"]["passed"] for findings in sizes)
    aside = None if passed else FAILED
    folder = publication.publish(Path(config.output), contents, _kept(config, job), aside)
    if config.lists_sizes:
        table = summary.render_lineup(named, folder / REPORTS)
    else:
        table = summary.render(sizes[0], folder / sizes[0].metrics["file"], folder / REPORT)
    if passed:
        table += f"\nTo publish it: {release.upload_command(config, job, folder)}"
    print(table, flush=True)
    return sizes, folder, table


def track(config: Config, sizes: Sequence[Findings], started: float) -> tuple[str, str]:
    """Log each size to MLflow. Returns the id of the run, or their parent, and what it printed."""
    tracker, options = Tracker(Path(config.store), config.tracking.experiment), config.tracking
    run_ids, lines = [], []
    for findings in sizes:
        run_ids.append(
            tracker.log_run(findings, started, bool(options.log_model or options.register_as))
        )
        if (name := options.register_as) and findings.metrics["gate"]["passed"]:
            version = tracker.register(run_ids[-1], name)
            lines.append(f"Registered as models:/{name}/{version}")
        elif name:
            lines.append(f"Not registered as {name}, since it failed the gate.")
    run_id = tracker.log_lineup(run_ids, started) if config.lists_sizes else run_ids[0]
    print(
        pointer := "\n".join([*lines, f"MLflow run {run_id}. {tracker.how_to_open()}"]), flush=True
    )
    return run_id, pointer
