"""What llama.cpp allocates, and the options that make it allocate just that.

It is reckoned from the model's config, so that a dry run needs no template.
tests/test_gguf_memory.py holds it to llama.cpp's own log.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pipeline.models.cache import BlockCache, block_caches
from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.targets.gguf_container import size_bytes
from pipeline.targets.llamacpp.arithmetic import CACHE_SPAN
from pipeline.targets.serving import (
    FLOAT_CACHE,
    Footprint,
    Footprints,
    Offload,
    Serving,
    padded,
    widest_outputs,
)

# The families whose cache keeps to a window, and those that keep a latent. Others keep it all.
_WINDOWED = {"afmoe", "cohere2", "exaone_moe", "gemma2", "gemma3_text", "gemma4_text", "gpt_oss"}
_WINDOWED |= {"llama4_text", "olmo3"}
_LATENT = {"deepseek_v2", "deepseek_v3", "glm4_moe_lite", "sarvam_mla", "youtu"}
_CELLS = 256  # a cache has a multiple of this
_CHECKPOINTS = 2  # copies of the windows and states, from which a chat goes on. llama.cpp keeps 32
# The code, and the tokenizer's tables for each token.
_PROGRAM_BYTES, _TOKEN_BYTES = 64_000_000, 600
_DRIVER_BYTES = 400_000_000  # on a card, and again on its host. It is not measured


@dataclass(frozen=True)
class FileShares:
    """A file's bytes, by where llama.cpp can put them."""

    total: int
    blocks: Counter[int]
    experts: Counter[int]  # the part of each block's that `--n-cpu-moe` moves
    tables: int  # which are always on the host
    tied: int  # of the tables, the one that a card holds too, as its head

    @classmethod
    def of(cls, fixed_bytes: int, costs: Mapping[Layer, int]) -> "FileShares":
        blocks, experts = Counter[int](), Counter[int]()
        for layer, cost in costs.items():
            if layer.block is not None and not (layer.vision or layer.lookup):
                blocks[layer.block] += cost
                experts[layer.block] += cost * (layer.expert is not None)
        tables = {x: cost for x, cost in costs.items() if x.lookup and not x.vision}
        tied = sum(cost for layer, cost in tables.items() if layer.head)
        return cls(fixed_bytes + sum(costs.values()), blocks, experts, sum(tables.values()), tied)

    def on_host(self, offload: Offload) -> int:
        whole = sum(self.blocks[block] for block in range(offload.blocks))
        return self.tables + whole + sum(self.experts[block] for block in range(*offload))


class LlamaCppMemory:
    """Of a model that writes text, with flash attention and one sequence."""

    def __init__(self, model: Model) -> None:
        config, self._caches = model.config.get_text_config(), block_caches(model)
        self._has_windows = config.model_type in _WINDOWED
        self._has_latent = config.model_type in _LATENT
        self._vocabulary, self._width = model.head.rows, model.head.cols
        self._widest = widest_outputs(model)
        keys = (own.latent if self._has_latent else own.key_width for own in self._caches)
        self._queries = max(keys, default=0) * getattr(config, "num_attention_heads", 0)
        inner = [x.parameters for x in model.layers if x.block is not None and not x.lookup]
        # A build with BLAS expands one matrix at a time to float32.
        self._program = _PROGRAM_BYTES + _TOKEN_BYTES * self._vocabulary + 4 * max(inner, default=0)

    @property
    def takes_blocks(self) -> bool:
        """Whether the heads can be cached in a quantized type."""
        return not any(
            own.key_width % CACHE_SPAN or own.value_width % CACHE_SPAN for own in self._caches
        )

    def footprints(self, weights: FileShares, serving: Serving) -> Footprints:
        held = [self._cache_bytes(own, serving) for own in self._caches]
        pairs = zip(self._caches, held, strict=True)
        saved = sum(size for own, size in pairs if self._slides(own) or own.state_bytes)
        program, logits = self._program + _CHECKPOINTS * saved, 4 * self._vocabulary
        inputs, in_blocks, at_head = (4 * serving.batch * n for n in self._token_values(serving))
        compute = max(in_blocks, at_head)
        if (offload := serving.offload) is None:
            return Footprints(Footprint(weights.total, sum(held), compute + logits, program))

        on_host, host_cache = weights.on_host(offload), sum(held[: offload.blocks])
        # For a prompt the card borrows the host's matrices, up to two of a block's three at once.
        borrowed = 2 * max(weights.blocks.values()) // 3 if any(offload) else 0
        # Its attention expands a block's quantized cache.
        floats = replace(serving, cache=FLOAT_CACHE)
        expanded = max(self._cache_bytes(own, floats) for own in self._caches)
        card = Footprint(
            weights.total - on_host + weights.tied,
            sum(held) - host_cache,
            max(in_blocks + borrowed, at_head),
            _DRIVER_BYTES + expanded * (serving.cache != FLOAT_CACHE),
        )
        buffers = logits + (in_blocks if any(offload) else inputs)
        return Footprints(card, Footprint(on_host, host_cache, buffers, program + _DRIVER_BYTES))

    def _slides(self, own: BlockCache) -> bool:
        return self._has_windows and bool(own.window)

    def _cells(self, own: BlockCache, serving: Serving) -> int:
        reach = (own.window or 0) + serving.batch if self._slides(own) else serving.context
        return padded(min(reach, serving.context), _CELLS) if own.heads else 0

    def _cache_bytes(self, own: BlockCache, serving: Serving) -> int:
        kind = "F16" if serving.cache == FLOAT_CACHE else serving.cache.upper()
        values = self._cells(own, serving) * (own.latent if self._has_latent else own.expanded)
        return size_bytes(kind, values) + own.past_state_bytes

    def _token_values(self, serving: Serving) -> tuple[int, int, int]:
        """The float32 values that the graph holds for a token: its inputs, in blocks, at the head.

        ggml reuses freed places where a tensor fits them, so these are bounds.
        """
        caches = {self._slides(own): self._cells(own, serving) for own in self._caches if own.heads}
        masks = 3 * sum(caches.values()) // 2  # each in float32, and again in float16
        width, vocabulary = self._width, self._vocabulary
        inputs = masks + 2 * width + 64
        # The wide outputs take the place of the float32 mask, as far as they fit it.
        cells = caches.get(False, 0)
        wide = max(3 * self._widest - cells, 0) // 2
        # The logits may have to lie past a gap that is too small for them.
        gap = min(vocabulary, 3 * cells // 2 + 6 * width) if masks else 0
        return (
            inputs,
            inputs + 2 * width + 4 * self._queries + wide,
            vocabulary + 3 * width + gap + 64,
        )


def cache_options(cache: str) -> list[str]:
    kind = "f16" if cache == FLOAT_CACHE else cache
    return ["-fa", "on", "-ctk", kind, "-ctv", kind]


def launch_options(serving: Serving, blocks: int) -> list[object]:
    """For llama-cli and llama-server. `blocks` are those of the file."""
    options: list[object] = ["-c", serving.context]
    if serving.limit or serving.cache != FLOAT_CACHE:
        options += cache_options(serving.cache)
    if not serving.limit:
        return options
    offload = serving.offload or Offload()
    options += ["-ub", serving.batch, "-np", 1]
    options += ["-ngl", blocks + 1 - offload.blocks if offload.blocks else "all"]  # with the head
    options += ["--n-cpu-moe", offload.experts] if offload.experts else []
    # Left alone, it would change these settings, copy the weights, and keep 8 GB of old prompts.
    options += ["--fit", "off", "--no-repack", "--cache-ram", 0]
    return [*options, "--ctx-checkpoints", _CHECKPOINTS]
