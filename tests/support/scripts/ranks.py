"""What each Gloo process of test_hook.py checks. Starting a process is slow, so they share one."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pipeline.gradients import COMPRESSORS, attach
from pipeline.gradients.training import on_ranks
from pipeline.support.errors import UserError

DEVICE = os.environ.get("RANKS_DEVICE", "cpu")
torch.backends.cudnn.deterministic = True


def network():
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last)
    hidden = (nn.Linear(128, 96), nn.Tanh(), nn.Linear(96, 128))
    return nn.Sequential(convolution, nn.Tanh(), nn.Flatten(), *hidden).to(DEVICE)


def hooked(model, *arguments, **settings):
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.01)  # several buckets, rebuilt once
    return ddp, attach(ddp, *arguments, **settings)


def backward(model, step, rank=None, factor=1.0):
    generator = torch.Generator().manual_seed(
        100 * step + (dist.get_rank() if rank is None else rank)
    )
    model.zero_grad()
    images = torch.randn(4, 3, 6, 6, generator=generator).to(DEVICE)
    (model(images).square().mean() * factor).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def true_mean(step):
    ranks = range(dist.get_world_size())
    return torch.stack([backward(network(), step, rank) for rank in ranks]).mean(0)


def mean_residual(state):
    tensors = state.state_dict()["tensors"]
    residual = torch.cat([t.flatten() for name, t in tensors.items() if "residual" in name])
    dist.all_reduce(residual)
    return residual / dist.get_world_size()


def assert_ranks_agree(tensor):
    first = tensor.clone()
    dist.broadcast(first, 0)
    assert torch.equal(first, tensor)


def nothing_is_lost_under_any_compressor():
    owed = true_mean(0) + true_mean(1) + true_mean(2)
    for name in (*COMPRESSORS, "adaptive"):
        ddp, state = hooked(network(), name, **{"ratio": 20} if name == "adaptive" else {})
        applied = sum(backward(ddp, step) for step in range(3))
        assert_ranks_agree(applied)
        waiting = 0 if name == "none" else mean_residual(state)
        torch.testing.assert_close(applied + waiting, owed, atol=1e-6, rtol=1e-4, msg=name)


def the_ratio_counts_every_byte_and_settings_change():
    ddp, state = hooked(network(), ratio=30, every=10, warmup_steps=2)
    for step in range(2):
        torch.testing.assert_close(backward(ddp, step), true_mean(step))
    assert state.statistics.ratio == pytest.approx(1, rel=1e-3)
    state.statistics.reset()
    for step in range(20):
        backward(ddp, step)
    assert 30 <= state.statistics.ratio < 65
    assert 0 < state.statistics.error < 5
    choices = [None] * dist.get_world_size()
    dist.all_gather_object(choices, state.choices)
    assert all(theirs == state.choices for theirs in choices)
    waiting = mean_residual(state)
    state.configure("none")
    torch.testing.assert_close(backward(ddp, 0), true_mean(0) + waiting)


def a_resumed_run_equals_an_unbroken_one(folder):
    for name, options in (
        ("adaptive", {"ratio": 20, "every": 4}),
        ("int4", {"stochastic": True}),
        ("randomk", {}),
    ):
        ddp, state = hooked(network(), name, **options)
        for step in range(5):
            backward(ddp, step)
        state.save(folder)
        resumed, loaded = hooked(network(), "none")
        loaded.load(folder)
        for step in range(5, 10):
            assert torch.equal(backward(ddp, step), backward(resumed, step)), name
    foreign = state.state_dict() | {"rank": dist.get_rank() + 1}
    with pytest.raises(UserError, match="its own"):
        loaded.load_state_dict(foreign)


def a_step_that_is_not_finite_on_one_rank_changes_nothing():
    last = dist.get_rank() == dist.get_world_size() - 1
    for name, options in (
        *((name, {}) for name in COMPRESSORS),
        ("adaptive", {"ratio": 10}),
        ("adaptive", {"ratio": 5, "every": 1}),  # the bad step is one that would choose
    ):
        scaler = torch.amp.GradScaler(DEVICE, init_scale=1024.0)
        ddp, state = hooked(network(), name, scaler=scaler, **options)
        plain, _ = hooked(network(), name, **options)
        scaler.scale(torch.ones(1, device=DEVICE))
        torch.testing.assert_close(backward(ddp, 0, factor=1024) / 1024, backward(plain, 0))
        before = state.state_dict()
        assert backward(ddp, 1, factor=float("inf") if last else 1).isnan().all()
        after = state.state_dict()
        torch.testing.assert_close(after["tensors"], before["tensors"], atol=0, rtol=0)
        assert after["parameters"] == before["parameters"]
        scaler.update(8.0)
        torch.testing.assert_close(backward(ddp, 1, factor=8) / 8, backward(plain, 1))
        assert state.statistics.skipped_steps == 1


def the_error_is_that_of_what_this_rank_sent():
    gradient = backward(network(), 0)
    for feedback in (True, False):
        ddp, state = hooked(network(), "threshold", threshold=1e-3, error_feedback=feedback)
        backward(ddp, 0)
        dropped = gradient[gradient.abs() <= 1e-3]
        assert state.statistics.error == pytest.approx(
            float(dropped.norm() / gradient.norm()), 1e-4
        )


def a_gathered_step_takes_one_collective():
    ddp, _ = hooked(network(), "lowrank")
    for step in range(2):  # DDP has collectives of its own at first
        backward(ddp, step)
    before = ddp.process_group._get_sequence_number_for_group()
    backward(ddp, 2)
    assert ddp.process_group._get_sequence_number_for_group() == before + 1


class Lone(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape, dtype=torch.float16))

    def forward(self, value):
        return (self.weight * value).sum()


def fp16_means_survive_in_buckets_of_one_kind():
    for shape, name in (((9,), "powersgd"), ((9, 9), "powersgd"), ((9,), "none"), ((9,), "int8")):
        for value in torch.tensor([40000, 6e-8], device=DEVICE).half():
            ddp, _ = hooked(Lone(*shape).to(DEVICE), name)
            ddp(value).backward()
            assert (ddp.module.weight.grad == value).all(), (name, value)


def state_keeps_within_its_memory():
    size = sum(parameter.nbytes for parameter in network().parameters())
    ddp, state = hooked(network(), "topk", memory_bytes=size * 3 // 4)
    backward(ddp, 0)
    assert state.state_bytes == size // 2
    with pytest.raises(UserError, match="memory_bytes allows"):
        hooked(network(), "topk", memory_bytes=size // 4)


def a_dead_rank_is_an_error():
    ddp, _ = hooked(network(), "topk", timeout_s=20)
    for step in range(2):
        backward(ddp, step)
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="died or stalled"):
        backward(ddp, 2)
    print("noticed the dead rank", flush=True)
    os._exit(0)


def check_all(folder):
    nothing_is_lost_under_any_compressor()
    the_ratio_counts_every_byte_and_settings_change()
    a_resumed_run_equals_an_unbroken_one(folder)
    a_step_that_is_not_finite_on_one_rank_changes_nothing()
    fp16_means_survive_in_buckets_of_one_kind()
    the_error_is_that_of_what_this_rank_sent()
    a_gathered_step_takes_one_collective()
    state_keeps_within_its_memory()
    if dist.get_world_size() > 1:
        a_dead_rank_is_an_error()


if __name__ == "__main__":
    if sys.argv[1] == "nccl":  # it refuses two ranks on one GPU
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        check_all(Path(sys.argv[2]))
        dist.destroy_process_group()
    else:
        on_ranks(int(sys.argv[1]), check_all, Path(sys.argv[2]))
