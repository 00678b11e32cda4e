"""Gradient compression beside plain DDP and torch's PowerSGD hook, on two Gloo ranks.

`quality` trains each workload from each seed. `speed` times top-k and a PowerSGD step. `link`
trains across two network namespaces joined at 100 Mbit/s, and needs root and iproute2.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as peer
from torch.nn.parallel import DistributedDataParallel

from experiments.bench import best_seconds
from pipeline import gradients
from pipeline.gradients import workloads
from pipeline.gradients.training import on_ranks, train


def show(rows: Any) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(pd.DataFrame(rows).to_string(), flush=True)


def peer_hook(model: DistributedDataParallel, rank: int) -> Any:
    """Two plain steps first are the fewest that it accepts."""
    state = peer.PowerSGDState(None, rank, start_powerSGD_iter=2)
    model.register_comm_hook(state, peer.powerSGD_hook)
    return state


def makers(args: argparse.Namespace) -> dict[str, Callable[[], workloads.Exercise]]:
    return {"digits": workloads.digits, "text": partial(workloads.text, args.text)}


def quality(args: argparse.Namespace) -> None:
    rows: list[dict[str, Any]] = []
    figures = ["ratio", "accuracy", "validation_loss"]
    for name in args.workloads:
        for seed in range(args.seeds):
            states: list[Any] = []
            run = partial(train, makers(args)[name], steps=args.steps, seed=seed, points=1)
            found = {"plain DDP": run(lambda model: None)[-1] | {"ratio": 1}}
            found["torch PowerSGD"] = run(lambda m: states.append(peer_hook(m, 1)))[-1]  # noqa: B023
            ratio = states[0].compression_stats()[0]  # its plain steps are not held against it
            found["torch PowerSGD"]["ratio"] = ratio
            hook = partial(adaptive_hook, ratio=max(ratio, args.ratio))
            found["adaptive"] = run(hook)[-1]
            rows += [{"workload": name, "method": k, "seed": seed} | v for k, v in found.items()]
            show(
                [{k: row[k] for k in ("workload", "method", "seed", *figures)} for row in rows[-3:]]
            )
    grouped = pd.DataFrame(rows).groupby(["workload", "method"], sort=False)[figures]
    show(grouped.agg(["mean", "std"]).round(4))


def adaptive_hook(model: DistributedDataParallel, ratio: float) -> gradients.Statistics:
    return gradients.attach(model, ratio=ratio).statistics


def powersgd_step(hook: str, rank: int) -> None:
    """A backward pass of one sample through 16M weights, so that the hook is most of it."""
    layers = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
    # One bucket: under Gloo, torch's hook deadlocks on several.
    model = DistributedDataParallel(layers, bucket_cap_mb=1000)
    if hook == "torch":
        peer_hook(model, rank)
    else:
        gradients.attach(model, "powersgd", rank=rank)
    times = timeit.repeat(lambda: model(torch.randn(1, 1024)).sum().backward(), number=1, repeat=45)
    milliseconds = 1000 * pd.Series(times[5:])
    show(
        [
            {
                "hook": hook,
                "rank": rank,
                "median ms": milliseconds.median(),
                "least ms": milliseconds.min(),
            }
        ]
    )


def speed(args: argparse.Namespace) -> None:
    values, codec = torch.randn(2**24), gradients.compressor("topk", ratio=0.01)
    times = {
        "torch.topk": best_seconds(lambda: values.abs().topk(len(values) // 100, sorted=False)),
        "bitbudget top-k": best_seconds(lambda: codec.compress(values)),
    }
    show({"ms": {name: 1000 * seconds for name, seconds in times.items()}})
    for rank in (1, 4, 16):
        for hook in ("torch", "bitbudget"):
            # In new processes: what an earlier model left in the heap can halve a time.
            on_ranks(2, powersgd_step, hook, rank)


def race(args: argparse.Namespace) -> None:
    """Compression trains again with more steps until it reaches the plain run's loss."""
    rows, hook = [], partial(adaptive_hook, ratio=args.ratio)
    figures = ["step", "validation_loss", "train_seconds"]
    for name in args.workloads:
        train(makers(args)[name], hook, steps=2, seed=0, points=1)  # loads the kernels
        for seed in range(args.seeds):
            run = partial(train, makers(args)[name], seed=seed, points=1)
            plain = run(lambda model: None, steps=args.steps)[-1]
            for factor in (1, 1.025, 1.05, 1.1, 1.2, 1.4, 1.7, 2.2, 3):
                found = run(hook, steps=round(factor * args.steps))[-1]
                if reached := found["validation_loss"] <= plain["validation_loss"]:
                    break
            row = {"workload": name, "seed": seed, "reached": reached}
            row |= {f"plain {key}": plain[key] for key in figures} | {k: found[k] for k in figures}
            rows.append(row | {"sooner": plain["train_seconds"] / found["train_seconds"]})
            show(rows[-1:])
    show(rows)


@contextlib.contextmanager
def namespaces() -> Iterator[list[str]]:
    names = [f"bitbudget{os.getpid()}-{side}" for side in (0, 1)]
    commands = [f"netns add {name}" for name in names]
    commands.append(f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}")
    for side, name in enumerate(names):
        commands += [
            f"-n {name} addr add 10.77.0.{side + 1}/24 dev wire",
            f"-n {name} link set wire up",
            f"-n {name} link set lo up",
            f"netns exec {name} tc qdisc add dev wire root tbf rate 100mbit burst 16kb latency 1s",
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


def link(args: argparse.Namespace) -> None:
    if "RANK" in os.environ:
        on_ranks(2, race, args)
        return
    group = {"MASTER_ADDR": "10.77.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}
    command = [sys.executable, "-m", "experiments.gradient_compression", *sys.argv[1:]]
    with namespaces() as names:
        processes = []
        for rank, name in enumerate(names):
            env = os.environ | group | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "wire"}
            processes.append(subprocess.Popen(["ip", "netns", "exec", name, *command], env=env))
            time.sleep(1)
        sys.exit(max(abs(process.wait()) for process in processes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["quality", "speed", "link"])
    parser.add_argument("--text", type=Path, help="for the transformer")
    parser.add_argument("--workloads", nargs="+", default=["digits", "text"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--ratio", type=float, default=50.5)
    args = parser.parse_args()
    if args.part != "speed" and "text" in args.workloads and not args.text:
        parser.error("the text workload needs --text FILE")
    parts: Any = {"quality": partial(on_ranks, 2, quality), "speed": speed, "link": link}
    parts[args.part](args)


if __name__ == "__main__":
    main()
