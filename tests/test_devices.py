"""The GPU path, on a stand-in device that holds real values and refuses to mix with the CPU."""

import pandas as pd
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pipeline.algorithms import devices
from pipeline.engine import verify
from pipeline.engine.chain import run_chain
from pipeline.support.errors import UserError
from pipeline.support.files import read_json

META = torch.device("meta")
aten = torch.ops.aten


class Far(torch.Tensor):
    """Values that say that they are on the meta device."""

    @staticmethod
    def __new__(cls, values):
        far = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=META
        )
        far.values_here = values
        return far

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return StandIn.dispatch(func, args, kwargs)


class StandIn(TorchDispatchMode):
    products = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.dispatch(func, args, kwargs)

    @classmethod
    def dispatch(cls, func, args, kwargs):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        far = any(isinstance(x, Far) for x in tensors)
        if not far and kwargs.get("device") != META:
            return func(*args, **kwargs)
        if func is not aten.copy_.default and far:
            assert all(isinstance(x, Far) or not x.dim() for x in tensors), f"{func} mixes devices"
        cls.products += func is aten.mm.default
        stays = kwargs.get("device") in (META, None)
        here = tree_map_only(Far, lambda x: x.values_here, (args, kwargs))
        found = func(*here[0], **here[1] | ({"device": devices.CPU} if "device" in kwargs else {}))
        if stays and isinstance(found, torch.Tensor):
            assert found.dtype != torch.float64, f"{func} gives float64, which MPS lacks"
        if func._schema.is_mutable:
            return kwargs.get("out", args[0])
        return tree_map_only(torch.Tensor, Far, found) if stays else found


@pytest.mark.parametrize(
    "overrides",
    [
        [
            "data.path=null",
            "search.trials=1",
            "+experiment=best",
            "quantize.train_steps=3",
            "target=llamacpp",
            "search.schemes=[Q4_1,Q8_0]",
            "evaluate.uniform=false",
        ],
        ["target=native", "quantize.activations=static", "objective.bits=9"],
    ],
)
@pytest.mark.slow
def test_a_run_on_another_device_agrees_with_the_cpu(project, tmp_path, monkeypatch, overrides):
    from bitkernels import rounding

    def launch(kernel, threads, *arguments):
        """The CPU twin, which test_cuda.py holds the kernel to."""
        launched.append(kernel.__name__)
        getattr(rounding, kernel.__name__)(*(x.values_here.numpy() for x in arguments))

    expected, launched = project.stages("evaluate", *overrides), []
    # transformers builds its own models on the meta device, which the stand-in has taken over.
    monkeypatch.setattr(verify, "_stock", lambda *_: None)
    monkeypatch.setattr(devices, "launch", launch)
    monkeypatch.setattr(devices, "choose", lambda name: META)
    has_kernels = "target=llamacpp" in overrides
    monkeypatch.setattr(devices, "kernel_problem", lambda _: "" if has_kernels else "No kernels.")
    inputs = project.open(*overrides)
    with StandIn():
        folders = run_chain(inputs, "evaluate")[0].folders
    assert StandIn.products
    assert set(launched) == ({"round_block"} if has_kernels else set())
    assert_alike(folders, expected)


def assert_alike(folders, expected):
    """Other sums tip a few roundings, which the feedback then spreads, so KL cannot be equal."""

    def figures(stages):
        table = pd.read_parquet(stages["sensitivity"] / "sensitivity.parquet")
        return table.predicted_kl, read_json(stages["evaluate"] / "summary.json")["metrics"]

    (predicted, metrics), (on_the_cpu, wanted) = figures(folders), figures(expected)
    assert folders["calibrate"] != expected["calibrate"]
    assert (predicted / on_the_cpu - 1).abs().median() < 0.005
    assert metrics["original_perplexity"] == pytest.approx(wanted["original_perplexity"], rel=1e-4)
    assert metrics["kl"] == pytest.approx(wanted["kl"], rel=0.03)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_run_on_a_gpu_agrees_with_the_cpu(project):
    assert_alike(*(project.stages("evaluate", f"device={name}") for name in ("cuda", "cpu")))


def test_a_numba_cuda_that_cannot_compile_leaves_rounding_to_torch(project, monkeypatch):
    def launch(*arguments):
        raise AttributeError("module 'numpy' has no attribute 'row_stack'")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "launch", launch)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10**9, 10**9))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(devices, "kernel_problem", lambda _, f=devices.kernel_problem: f(META))
    inputs = project.open("device=cuda")
    assert inputs.placement.device == torch.device("cuda")
    assert any("row_stack" in note and "[cuda]" in note for note in inputs.notes)


@pytest.mark.parametrize("name", ["cuda:99", *["mps"] * (not torch.mps.is_available())])
def test_a_gpu_that_is_not_there_is_refused(project, name):
    with pytest.raises(UserError, match="torch finds"):
        project.open(f"device={name}")
