"""A stand-in for a GPU. It holds real values, refuses to mix them with the CPU's, and counts what a
GPU would pay for.
"""

import contextlib
import weakref
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from bitkernels import with_numba
from pipeline.formats import kernels

DEVICE, HOST = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
# The host needs a value, or the size of the result, before it can go on.
_WAITING = {
    *(aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.masked_select),
    *(aten._unique2, aten.unique_dim, aten.bincount, aten._linalg_check_errors, aten._linalg_eigh),
}
_FREE = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}


class Far(torch.Tensor):
    """Values that say that they are on the meta device."""

    @staticmethod
    def __new__(cls, values):
        layout = values.shape, values.stride(), values.storage_offset()
        far = torch.Tensor._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=DEVICE)
        far.values_here = values
        return far

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return StandIn().__torch_dispatch__(func, types, args, kwargs)

    def tolist(self):
        return self.cpu().tolist()


class StandIn(TorchDispatchMode):
    """`costs` has `launches`, `waits`, `to_device` and `to_host`, the last two in bytes."""

    def __init__(self):
        super().__init__()
        self.costs, self.peak_bytes, self._held = Counter(), 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        far = any(isinstance(x, Far) for x in tensors)
        if not far and kwargs.get("device") != DEVICE:
            return func(*args, **kwargs)
        if func is not aten.copy_.default and far:
            assert all(isinstance(x, Far) or not x.dim() for x in tensors), f"{func} mixes devices"
        stays = kwargs.get("device") in (DEVICE, None)
        here = tree_map_only(Far, lambda x: x.values_here, (args, kwargs))
        found = func(*here[0], **here[1] | ({"device": HOST} if "device" in kwargs else {}))
        if stays and isinstance(found, torch.Tensor):
            assert found.dtype != torch.float64, f"{func} gives float64, which MPS lacks"
        if torch.Tag.inplace_view in func.tags:  # the shape that it shows must change too
            with torch._C._DisableTorchDispatch():
                func(*args, **kwargs)
        if func._schema.is_mutable:
            found = kwargs.get("out", args[0])
        elif stays:
            found = tree_map_only(torch.Tensor, self._far, found)
        self._count(func, args, kwargs, found)
        return found

    def _count(self, func, args, kwargs, found):
        if func in (aten.copy_.default, aten._to_copy.default):
            source = args[func is aten.copy_.default]
            if isinstance(source, Far) != isinstance(found, Far):
                self.costs["to_device" if isinstance(found, Far) else "to_host"] += source.nbytes
                is_queued = isinstance(found, Far) and kwargs.get(
                    "non_blocking", args[2:] == (True,)
                )
                self.costs["waits"] += not is_queued
                return
        is_indexing = func.overloadpacket in (aten.index, aten.index_put_)
        by_mask = is_indexing and any(x is not None and x.dtype == torch.bool for x in args[1])
        self.costs["waits"] += by_mask or func.overloadpacket in _WAITING
        self.costs["launches"] += not (func.is_view or func.overloadpacket in _FREE)

    def _far(self, values):
        storage = values.untyped_storage()
        if id(storage) not in self._held:
            self._held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self._held.pop, id(storage))
            self.peak_bytes = max(self.peak_bytes, sum(self._held.values()))
        return Far(values)

    def __getattr__(self, name):
        """A kernel: one launch, by numba's twin, to which test_device_kernels.py holds Triton's."""
        kernel = getattr(with_numba, name)

        def launched(*arguments):
            self.costs["launches"] += 1
            with _disable_current_modes():
                found = kernel(*(x.values_here if isinstance(x, Far) else x for x in arguments))
                return tree_map_only(torch.Tensor, self._far, found)

        return launched


@contextlib.contextmanager
def stand_in(monkeypatch, has_triton=True):
    device = StandIn()
    monkeypatch.setattr(kernels, "triton_problem", lambda _: "It is a stand-in.")
    if has_triton:
        monkeypatch.setattr(kernels, "with_torch", device)
    with device:
        yield device
