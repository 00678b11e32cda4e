"""`target=vllm`: the compressed-tensors folders that vLLM's Marlin or CPU kernel accepts."""

from pipeline.errors import UserError
from pipeline.formats.integer import IntScheme
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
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
    snippet = "sh\nvllm serve model"
    stays_packed = True
    takes_ranks = True

    def prepare(self) -> None:
        super().prepare()
        source, ranks = self.source, self.options.tensor_parallel
        self.cache_value_bytes = 1 if self.options.fp8_cache else 2
        heads, shared, _ = source.heads
        uneven = any(_split_side(x) % ranks for x in source.layers if x.block is not None)
        if uneven or heads % ranks or (shared % ranks and ranks % shared):
            raise UserError(
                f"vLLM cannot split {heads} heads, {shared} key-value heads and this model's "
                f"widths over {ranks} ranks. Choose a target.tensor_parallel that divides them."
            )
        ends = ", ".join(layer.name for layer in source.layers_in(None))
        self.notes.append(f"Left in floating point, which every vLLM release loads: {ends}.")

    def defaults(self) -> list[Scheme]:
        schemes = [parse_scheme(name) for name in _DEFAULTS]
        usable = [scheme for scheme in schemes if self.options.device == "gpu" or scheme.bits == 4]
        return usable + [scheme for scheme in super().defaults() if scheme.bits >= 16]

    def allows(self, layer: Layer, scheme: Scheme) -> bool:
        on_gpu = self.options.device == "gpu"
        if layer.kind in self._unpacked:  # evaluate reloads the file in transformers
            return scheme.is_float
        if scheme.activations:
            # Its scaled products: 8 bits of one type on both sides, with no groups.
            usable = scheme.activations.dtype == "int8" or on_gpu
            shape = (scheme.weights.name, scheme.activations.dtype) in _SCALED
            return usable and shape and layer.block is not None
        if not isinstance(scheme, IntScheme):
            return scheme.is_float
        if layer.block is None or scheme.group not in _GROUPS:
            return False
        by_input, ranks = layer.name.endswith(_SPLIT_BY_INPUT), self.options.tensor_parallel
        rows = layer.rows if by_input else layer.rows // ranks
        cols = layer.cols // ranks if by_input else layer.cols
        # On each rank: whole groups, and whole words of codes and of zero points.
        tile = 8 if on_gpu else 32
        if not scheme.fits(cols) or cols % tile or rows % tile:
            return False
        return scheme.bits == 4 or (scheme.bits == 8 and scheme.symmetric and on_gpu)

    def units(self) -> list[tuple[Layer, ...]]:
        units: dict[tuple[str, str], list[Layer]] = {}
        for layer in self.source.layers:
            parent, _, last = layer.name.rpartition(".")
            units.setdefault((parent, _FUSED.get(last, last)), []).append(layer)
        return [tuple(unit) for unit in units.values()]


def _split_side(layer: Layer) -> int:
    """The side of a block's layer that is divided among the ranks."""
    return layer.cols if layer.name.endswith(_SPLIT_BY_INPUT) else layer.rows
