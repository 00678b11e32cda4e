"""`target=vllm`: the compressed-tensors folders that vLLM's Marlin or CPU kernel accepts."""

from typing import Literal

from pipeline.errors import UserError
from pipeline.formats.integer import IntScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import FloatScheme, Scheme
from pipeline.models.layers import Layer
from pipeline.models.source import Source
from pipeline.targets.compressed import Transformers

_DEFAULTS = (
    "int4-channel-sym",
    "int4-g128-asym",
    "int4-g64-asym",
    "int4-g32-asym",
    "int8-channel-sym",
    "int8-g128-sym",
)
_SCALED = (("int8-channel-sym", "int8"), ("fp8-channel", "fp8"))
_GROUPS = (32, 64, 128, "channel")
_FUSED = {"q_proj": "qkv", "k_proj": "qkv", "v_proj": "qkv", "gate_proj": "up", "up_proj": "up"}
_SPLIT_BY_INPUT = ("o_proj", "down_proj")  # the other layers are split across ranks by output


class Vllm(Transformers):
    name = "vllm"
    stays_packed = True

    def __init__(
        self,
        source: Source,
        ranks: int = 1,
        device: Literal["gpu", "cpu"] = "gpu",
        fp8_cache: bool = False,
    ) -> None:
        super().__init__(source, fp8_cache)
        self.ranks, self.device = ranks, device
        heads, shared, _ = source.heads
        uneven = any(side % ranks for layer in source.layers for side in _split_side(layer))
        if uneven or heads % ranks or (shared % ranks and ranks % shared):
            raise UserError(
                f"vLLM cannot split {heads} heads, {shared} key-value heads and this model's "
                f"widths over {ranks} ranks. Choose a target.tensor_parallel that divides them."
            )
        ends = ", ".join(layer.name for layer in source.layers_in(None))
        self.notes.append(f"Left in floating point, which every vLLM release loads: {ends}.")

    def defaults(self) -> list[Scheme]:
        schemes = [parse_scheme(name) for name in _DEFAULTS]
        usable = [scheme for scheme in schemes if self.device == "gpu" or scheme.bits == 4]
        return usable + [scheme for scheme in super().defaults() if scheme.bits >= 16]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        if scheme.activations:
            # Its scaled products: 8 bits of one type on both sides, with no groups.
            usable = scheme.activations.dtype == "int8" or self.device == "gpu"
            shape = (scheme.weights.name, scheme.activations.dtype) in _SCALED
            return usable and shape and layer.block is not None
        if not isinstance(scheme, IntScheme):
            return isinstance(scheme, FloatScheme)
        if layer.block is None or scheme.group not in _GROUPS:
            return False
        by_input = layer.name.endswith(_SPLIT_BY_INPUT)
        rows = layer.rows if by_input else layer.rows // self.ranks
        cols = layer.cols // self.ranks if by_input else layer.cols
        # On each rank: whole groups, and whole words of codes and of zero points.
        tile = 8 if self.device == "gpu" else 32
        if not scheme.fits(cols) or cols % tile or rows % tile:
            return False
        return scheme.bits == 4 or (scheme.bits == 8 and scheme.symmetric and self.device == "gpu")

    def units(self) -> list[tuple[Layer, ...]]:
        units: dict[tuple[str, str], list[Layer]] = {}
        for layer in self.source.layers:
            parent, _, last = layer.name.rpartition(".")
            units.setdefault((parent, _FUSED.get(last, last)), []).append(layer)
        return [tuple(unit) for unit in units.values()]


def _split_side(layer: Layer) -> list[int]:
    """The side of a block's layer that is divided among the ranks."""
    if layer.block is None:
        return []
    return [layer.cols if layer.name.endswith(_SPLIT_BY_INPUT) else layer.rows]
