"""What vLLM needs on its cards, all together. It is reckoned from its code, and not measured."""

from pipeline.models.cache import block_caches
from pipeline.models.model import Model
from pipeline.targets.serving import FLOAT_CACHE, Footprint, Serving, padded, widest_outputs

SEQUENCES = 16  # that a server within a limit runs at once. They share the cache
_PAGE = 16  # tokens
_PROGRAM_BYTES = 1_000_000_000  # of each rank: the driver's context, kernels and captured graphs
_LOGIT_BYTES = 20  # the sampler sorts and sums float32 copies


class VllmMemory:
    def __init__(self, model: Model, ranks: int, value_bytes: int) -> None:
        """`value_bytes` are those of a cached value, unless a `Serving` asks for FP8."""
        self._caches, self._ranks, self._value_bytes = block_caches(model), ranks, value_bytes
        self._widest, self._vocabulary = widest_outputs(model), model.head.rows

    def footprint(self, file_bytes: int, serving: Serving) -> Footprint:
        value_bytes = self._value_bytes if serving.cache == FLOAT_CACHE else 1
        cache = 0
        for own in self._caches:
            tokens = min(serving.context, (own.window or serving.context) + serving.batch)
            # Each rank holds a whole latent, and at least one head.
            width = self._ranks * own.latent
            width = width or max(own.heads, self._ranks) * (own.key_width + own.value_width)
            cache += value_bytes * width * (padded(tokens, _PAGE) + 2 * _PAGE)
            cache += SEQUENCES * own.state_bytes
        buffers = 4 * serving.batch * self._widest
        buffers += self._ranks * SEQUENCES * self._vocabulary * _LOGIT_BYTES
        return Footprint(file_bytes, cache, buffers, self._ranks * _PROGRAM_BYTES)
