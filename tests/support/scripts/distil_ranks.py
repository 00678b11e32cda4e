"""What each process of test_training.py's torchrun does."""

import torch
import torch.distributed as dist

import pipeline
from pipeline.api import distillation
from support.networks import mlp, noise
from support.scripts.ranks import assert_ranks_agree

dist.init_process_group("gloo")
torch.manual_seed(0)
states, attach = [], distillation.attach
distillation.attach = lambda *args, **kwargs: states.append(attach(*args, **kwargs))
model = pipeline.simulate(mlp(), "int2-channel-asym")
losses = pipeline.distil(model, noise(40), 150)
assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
assert states[0].statistics.ratio >= 10
assert_ranks_agree(torch.cat([p.detach().flatten() for p in model.parameters()]))
print("agreed", flush=True)
dist.destroy_process_group()
