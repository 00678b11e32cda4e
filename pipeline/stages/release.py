"""A release: one size or several, with what the hub shows and what a runtime starts from.

One size of a format that is a folder is its own release. Any other lies in the output folder.
"""

import filecmp
import glob
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pipeline.engine.chain import Results
from pipeline.engine.job import Job
from pipeline.engine.steps import PLAN, STATISTICS, TABLE
from pipeline.report import card
from pipeline.report.findings import Findings
from pipeline.stages.config import Config
from pipeline.stages.publication import CARD, FAILED, METRICS, REPORT, REPORTS, UNCHECKED
from pipeline.support import manifest
from pipeline.support.console import log, shell_command

Files = dict[str, Path]  # a size's export, by its names in the release. A runtime gets the first

_IGNORES, _SECOND_CARD = ".gitignore", "model-card.md"
_NOT_PUBLISHED = (
    *(f"{folder}/*" for folder in (REPORTS, FAILED, UNCHECKED, "frontier", "model", ".bitbudget")),
    *(PLAN, TABLE, STATISTICS, METRICS, REPORT, "compare.html", _SECOND_CARD),
    ".bitbudget-manifest.*",
)


def _rule(pattern: str) -> str:
    """As a line of a `.gitignore`."""
    return "/" + pattern.replace("/*", "/")


def is_own_folder(config: Config, job: Job) -> bool:
    return not (config.lists_sizes or Path(job.target.file).suffix)


def _has_own_names(config: Config, job: Job) -> bool:
    return config.lists_sizes or bool(config.model.name and not is_own_folder(config, job))


def patterns(config: Config, job: Job) -> list[str]:
    """Globs for the exports and licences of a release that is not its own folder."""
    names = job.target.release_globs() if _has_own_names(config, job) else job.target.files
    folder = Path(config.output)
    for file in _licences(config, job):
        if not ((folder / file.name).is_file() and filecmp.cmp(file, folder / file.name, False)):
            names.append(glob.escape(file.name))
    return names


def _licences(config: Config, job: Job) -> list[Path]:
    """Beside one size, a licence that the user has put there stays in place of the source's."""
    assert job.model.checkpoint
    folder = Path(config.output)
    files = [file for file in job.model.checkpoint.companions if file.name.startswith("LICENSE")]
    ours = manifest.record(folder, "run")
    return [
        file
        for file in files
        if config.lists_sizes or file.name in ours or not (folder / file.name).exists()
    ]


def labels(everything: Sequence[Results]) -> list[str]:
    """Such as `4.5bpw`, with the decimals that tell the files apart."""
    files = [results.folders["quantize"] for results in everything]
    for decimals in range(1, 9):
        found = [_label(results, decimals) for results in everything]
        if len(set(found)) == len(set(zip(found, files, strict=True))):
            break
    if len(set(found)) < len(found):
        log.warning("Some of the budgets give the same file, which the release holds once.")
    return found


def _label(results: Results, decimals: int) -> str:
    """The bits that were asked for, unless the file is clearly smaller."""
    job, size = results.job, _size_bytes(results)
    asked, bits = job.options.objective.bits, 8 * size / job.model.parameters
    if not isinstance(asked, float) or decimals > 1:
        return f"{round(bits, decimals)}bpw"
    fills_budget = size > 0.97 * (job.limits.max_bytes or 0)
    return f"{asked if fills_budget else round(min(asked, bits), 1)}bpw"


def _weight_files(results: Results) -> list[Path]:
    target = results.job.target
    return target.weight_files(results.folders["quantize"] / target.file)


def _size_bytes(results: Results) -> int:
    return sum(file.stat().st_size for file in _weight_files(results))


def files_of(config: Config, results: Results, label: str) -> Files:
    job, written = results.job, results.folders["quantize"]
    if _has_own_names(config, job):
        return job.target.release_files(written, label, job.options.search.vision)
    export = job.target.export(written)
    return {path.name: path for path in ([export] if export.is_dir() else _weight_files(results))}


def renamed(findings: Findings, files: Files) -> Findings:
    """With the names that its files have in the release."""
    snippet = findings.snippet
    for name, path in files.items():
        old = re.escape(path.name)  # as a quoted path, or as a word of a command
        is_shell = snippet.startswith("sh")
        snippet = re.sub(rf"(?<= ){old}(?!\S)" if is_shell else rf'(?<="){old}\b', name, snippet)
    metrics = findings.metrics | {"file": next(iter(files))}
    return replace(findings, snippet=snippet, metrics=metrics)


def contents(
    config: Config, everything: Sequence[Results], exports: Sequence[Files]
) -> dict[str, Path | str]:
    """All of the release that needs no measurement."""
    job = everything[0].job
    files: dict[str, Path | str] = {k: path for own in exports for k, path in own.items()}
    if is_own_folder(config, job):
        return files
    bits = {
        tuple(own): 8 * _size_bytes(results) / job.model.parameters
        for results, own in zip(everything, exports, strict=True)
    }
    servings = {tuple(own): x.serving for x, own in zip(everything, exports, strict=True)}
    files |= job.target.launch_files(bits, servings)
    files[_IGNORES] = "".join(f"{_rule(name)}\n" for name in _NOT_PUBLISHED)
    return files | {file.name: file for file in _licences(config, job)}


def cards(config: Config, job: Job, sizes: Mapping[str, Findings]) -> dict[str, str]:
    """`sizes` are by the name of each one's file or folder."""
    if is_own_folder(config, job):
        return {f"{job.target.file}/{CARD}": card.render(sizes, inside=True)}
    texts = {CARD: card.render(sizes)}
    if not Path(job.target.file).suffix:
        texts |= {f"{k}/{CARD}": card.render({k: own}) for k, own in sizes.items()}
    elif not _has_own_names(config, job):
        texts[_SECOND_CARD] = texts[CARD]
    return texts


def upload_command(config: Config, job: Job, folder: Path) -> str:
    """`hf upload` follows a `.gitignore`, but the folder's may be the user's own."""
    words = ["hf", "upload", job.target.repository or "OWNER/NAME"]
    if is_own_folder(config, job):
        return shell_command([*words, str(folder / job.target.file), "."])
    rules = (folder / _IGNORES).read_bytes().splitlines() if (folder / _IGNORES).is_file() else []
    lacking = [x for x in _NOT_PUBLISHED if _rule(x).encode() not in rules]
    return shell_command([*words, str(folder), ".", *(f"--exclude={name}" for name in lacking)])
