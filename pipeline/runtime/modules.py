"""Modules that hold their weights packed. They are for inference: no gradient passes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pipeline.formats.schemes import Encoded
from pipeline.runtime.matrix import PackedMatrix


class _Lazy(Tensor):
    """A weight for code that reads `module.weight`: it is decoded only if its values are used."""

    make: Callable[[], Tensor]

    @staticmethod
    def __new__(cls: Any, shape: tuple[int, ...], like: Tensor, make: Callable[[], Tensor]) -> Any:
        lazy = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        lazy.make = make
        return lazy

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        given = (args, kwargs or {})
        args, kwargs = tree_map_only(cls, lambda x: x.make().to(x.device, x.dtype), given)
        return func(*args, **kwargs)


class _Marked(nn.Module):
    marker: Tensor  # empty; it follows `.to`, and so holds the module's type and device

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("marker", torch.empty(0), persistent=False)


class PackedLayer(_Marked):
    """Its state dict is that of the module that it replaces, with the weight expanded."""

    has_bias = False
    transposed = False  # its weight is [cols, rows], as a Conv1D's is
    name = ""  # in its model
    tied: tuple[str, ...] = ()  # the names of all the modules that share its weight

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Tied modules must give one tensor, or it would be saved twice.
        keys = [f"{prefix.removesuffix(f'{self.name}.')}{name}.weight" for name in self.tied]
        saved = [destination[key] for key in keys if key in destination]
        module: Any = self
        destination[f"{prefix}weight"] = saved[0] if saved else module.weight.make().to(self.marker)
        if self.has_bias:
            destination[f"{prefix}bias"] = module.bias.clone()


class _Packed(PackedLayer):
    def __init__(self, matrix: PackedMatrix, scheme: str) -> None:
        super().__init__()
        self.matrix, self.scheme = matrix, scheme

    @property
    def weight(self) -> Tensor:
        rows, cols, decode = self.matrix.rows, self.matrix.cols, self.matrix.decode
        if self.transposed:
            return _Lazy((cols, rows), self.marker, lambda: decode().T.contiguous())
        return _Lazy((rows, cols), self.marker, decode)

    def extra_repr(self) -> str:
        return f"{self.matrix.rows} x {self.matrix.cols}, {self.scheme}"


class PackedLinear(_Packed):
    def __init__(self, matrix: PackedMatrix, scheme: str, int8: bool) -> None:
        super().__init__(matrix, scheme)
        self.int8, self.in_features, self.out_features = int8, matrix.cols, matrix.rows

    @property
    def bias(self) -> Tensor:
        return torch.from_numpy(self.matrix.bias[: self.out_features]).to(self.marker)

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(x, self.int8)


class PackedEmbedding(_Packed):
    def __init__(self, matrix: PackedMatrix, scheme: str, padding_idx: int | None) -> None:
        super().__init__(matrix, scheme)
        self.num_embeddings, self.embedding_dim = matrix.rows, matrix.cols
        self.padding_idx = padding_idx

    def forward(self, ids: Tensor) -> Tensor:
        return self.matrix.take(ids).to(self.marker.dtype)


def by_groups(encoded: Encoded, bias: Tensor | None, groups: int) -> list[PackedMatrix]:
    size = len(encoded.codes) // groups
    parts = [slice(start, start + size) for start in range(0, size * groups, size)]
    return [PackedMatrix(encoded.take(p), None if bias is None else bias[p]) for p in parts]


def convolve(
    x: Tensor,
    matrices: list[PackedMatrix],
    int8: bool,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
) -> Tensor:
    """A matrix for each group, applied to each patch of `x` [..., channels, height, width]."""
    sides = [
        (side + 2 * p - d * (k - 1) - 1) // s + 1
        for side, k, s, p, d in zip(x.shape[-2:], kernel, stride, padding, dilation, strict=True)
    ]
    patches = nn.functional.unfold(x, kernel, dilation, padding, stride).transpose(-1, -2)
    parts = zip(matrices, patches.chunk(len(matrices), -1), strict=True)
    out = torch.cat([matrix.multiply(part, int8) for matrix, part in parts], -1)
    return out.transpose(-1, -2).unflatten(-1, sides).contiguous()


class PackedConv2d(PackedLayer):
    def __init__(self, encoded: Encoded, bias: Tensor | None, like: nn.Conv2d, int8: bool) -> None:
        super().__init__()
        self.matrices, self.int8 = by_groups(encoded, bias, like.groups), int8
        self.scheme, self._shape = encoded.whole_scheme.name, tuple(like.weight.shape)
        for name in ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation"):
            setattr(self, name, getattr(like, name))
        self._margins = like._reversed_padding_repeated_twice
        self._filling = "constant" if like.padding_mode == "zeros" else like.padding_mode

    @property
    def weight(self) -> Tensor:
        def decode() -> Tensor:
            return torch.cat([matrix.decode() for matrix in self.matrices]).view(self._shape)

        return _Lazy(self._shape, self.marker, decode)

    @property
    def bias(self) -> Tensor:
        parts = [torch.from_numpy(matrix.bias[: matrix.rows]) for matrix in self.matrices]
        return torch.cat(parts).to(self.marker)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.pad(x, self._margins, self._filling)
        return convolve(
            x, self.matrices, self.int8, self.kernel_size, self.stride, (0, 0), self.dilation
        )

    def extra_repr(self) -> str:
        return f"{self._shape}, {self.scheme}"


def weight_bytes(model: nn.Module) -> int:
    """What the model's weights take in memory, packed or not. Shared ones count once."""
    held: dict[int, Any] = {id(x): x for x in (*model.parameters(), *model.buffers())}
    for module in model.modules():
        own = [module.matrix] if isinstance(module, _Packed) else getattr(module, "matrices", [])
        held |= {id(matrix): matrix for matrix in own}
    return sum(item.nbytes for item in held.values())
