"""Work spread over a Ray cluster. Results travel through the store, which every node mounts.

Each task can be run again without harm, so Ray simply repeats those of a worker that dies.
"""

import importlib.util
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pipeline.stages.config import Config
from pipeline.support import console
from pipeline.support.errors import UserError, gist

_RETRIES = 5
_PASSED_ON = ("MLFLOW_", "PG")  # how workers find the tracking server and log in to PostgreSQL


def connect(config: Config) -> Any:
    """The `ray` module, joined to the cluster."""
    if importlib.util.find_spec("ray") is None:
        raise UserError("cluster.address needs Ray: pip install 'bitbudget[ray]'")
    import ray

    if not ray.is_initialized():
        variables = {k: v for k, v in os.environ.items() if k.startswith(_PASSED_ON)}
        options = {"logging_level": "error", "log_to_driver": False}
        try:
            ray.init(config.cluster.address, runtime_env={"env_vars": variables}, **options)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            raise UserError(
                f"Cannot join a Ray cluster at {config.cluster.address} ({gist(error)}). Check "
                "that it runs and that RAY_AUTH_TOKEN is its token, or leave cluster.address out."
            ) from None
    return ray


def check(config: Config) -> None:
    """Every node must see this very store."""
    ray, marker = connect(config), Path(config.store) / f".{uuid.uuid4().hex}"
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    try:
        for node in _nodes(ray):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
            task = ray.remote(num_cpus=0, scheduling_strategy=there)(lambda: marker.exists())
            if not ray.get(task.remote()):
                raise UserError(
                    f"The node {node['NodeManagerHostname']} does not see {config.store}. Put the "
                    "store on a file system that every node mounts at the same path."
                )
    finally:
        marker.unlink()


def _nodes(ray: Any) -> list[dict[str, Any]]:
    if nodes := [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]:
        return nodes
    raise UserError("The Ray cluster has no node with a CPU. Add one with `ray start`.")


def places(config: Config, threads: int) -> int:
    """How many tasks run at once."""
    nodes = _nodes(connect(config))
    return max(1, sum(int(node["Resources"]["CPU"]) // threads for node in nodes))


def submit(config: Config, threads: int, work: Callable[..., Any], *arguments: Any) -> Any:
    """Start `work(config, *arguments)` on some node. There it spreads nothing further."""
    ray = connect(config)
    largest = max((node["Resources"] for node in _nodes(ray)), key=lambda has: has["CPU"])
    needs = {"num_cpus": min(threads, largest["CPU"])}
    needs["num_gpus"] = int(config.device != "cpu" and "GPU" in largest)
    alone = config.cluster.model_copy(update={"address": None})
    config = config.model_copy(update={"cluster": alone, "threads": threads})
    return ray.remote(max_retries=_RETRIES, **needs)(_task).remote(work, config, *arguments)


def gather(tasks: Sequence[Any], what: str) -> list[Any]:
    import ray

    try:
        return [ray.get(task) for task in console.progress(tasks, what)]
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.RayError as error:
        raise OSError(f"the Ray cluster lost a task: {gist(error)}") from None


def _task(work: Callable[..., Any], *arguments: Any) -> Any:
    console.configure()
    return work(*arguments)
