"""The command's way into the chain: a job with the store as its cache, and perhaps a cluster."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline import gradients
from pipeline.algorithms.linalg import using_threads
from pipeline.data.places import data_digest
from pipeline.engine.cache import Cache
from pipeline.engine.file_data import FileData
from pipeline.engine.job import Job, Subject, open_job, place
from pipeline.engine.steps import calibrate_step
from pipeline.models.checkpoint import Checkpoint, find_checkpoint
from pipeline.models.pretrained import open_checkpoint
from pipeline.stages import cluster
from pipeline.stages.checks import hessian_limit
from pipeline.stages.config import Config
from pipeline.stages.store import Store, create
from pipeline.support import manifest


def open_subject(config: Config, checkpoint: Checkpoint, sharers: int = 1) -> Subject:
    """`sharers` jobs share the memory."""
    cache = Cache(root := Path(config.store))  # a dry run writes nothing
    if not config.dry_run:
        manifest.check_folder(root)
        create(root)
        cache = Store(root, config.cluster.studies)
    model = open_checkpoint(checkpoint, config.model.task, cache.content_digest)
    data = FileData(model, config, exclude=(root, Path(config.output), *checkpoint.places))
    return place(config, model, data, cache, root, sharers)


def job_of(config: Config, checkpoint: Checkpoint, sharers: int = 1) -> Job:
    job = open_job(open_subject(config, checkpoint, sharers), config.dry_run)
    spread = partial(_spread, config, job.placement.threads) if config.cluster.address else None
    return replace(
        job,
        hessian_bytes=hessian_limit(config, job),
        spread=spread,
        gradient_hook=gradients.attach,
    )


def file_data(subject: Subject) -> FileData:
    assert isinstance(subject.data, FileData), "the command takes no batches"
    return subject.data


def data_sha256(subject: Subject) -> str | None:
    data = file_data(subject)
    spec, pictures = data.spec, data.splits.picture_files
    return spec.path and data_digest(
        spec.path, subject.cache.content_digest, spec.exclude, pictures
    )


def _spread(
    config: Config, threads: int, work: Callable[..., None], argument: Any, what: str, most: int
) -> None:
    count = min(most, cluster.places(config, threads))
    shares = [slice(number, None, count) for number in range(count)]
    started = [cluster.submit(config, threads, _on_worker, work, argument, s) for s in shares]
    cluster.gather(started, f"{what}, on the cluster")


def _on_worker(config: Config, work: Callable[..., None], argument: Any, share: slice) -> None:
    job = job_of(config, find_checkpoint(str(config.model.path), config.model.revision))
    with using_threads(job.placement.threads):
        work(job, calibrate_step(job), argument, share)
