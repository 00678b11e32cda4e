"""What mlx-lm holds at its peak, which comes with the last batch of a prompt."""

from pipeline.models.cache import BlockCache, block_caches
from pipeline.models.model import Model
from pipeline.targets.serving import Footprint, Serving, padded, widest_outputs

# The families whose code keeps to a window, and those that keep a latent. Others keep it all.
_WINDOWED = {"afmoe", "cohere2", "exaone4", "exaone_moe", "gemma3_text", "gemma3n_text", "olmo3"}
_WINDOWED |= {"gemma4_text", "gpt_oss", "llama4_text", "mellum", "laguna", "recurrent_gemma"}
_WINDOWED |= {"gemma4_unified_text", "muse_glimmer_text"}
_LATENT = {"deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "mistral4"}
_LATENT |= {"longcat_flash"}
_STEP = 256  # tokens by which a cache grows
_PROGRAM_BYTES = 400_000_000  # Python, with transformers and a tokenizer


class MlxMemory:
    def __init__(self, model: Model) -> None:
        config = model.config.get_text_config()
        self._family, self._caches = config.model_type, block_caches(model)
        self._value_bytes, self._heads = (
            model.stored_as.bits // 8,
            getattr(config, "num_attention_heads", 0),
        )
        self._indexer = 2 * (getattr(config, "index_head_dim", None) or 0)  # cached for a token
        self._widest, self._vocabulary = widest_outputs(model), model.head.rows

    def footprint(self, weight_bytes: int, serving: Serving) -> Footprint:
        held = [self._keys_and_values(own, serving) for own in self._caches]
        cache = sum(held) + sum(own.state_bytes for own in self._caches)
        # Attention's scores are counted, since it is fused only on a GPU and for some heads.
        scores = (self._heads + 1) * serving.context * (1 + (self._family in _LATENT))
        token = self._value_bytes * (scores + 3 * self._widest)
        if not any(held):  # a scan keeps each token's state
            token = 2 * cache // len(held) + 3 * self._value_bytes * self._widest
        # A cache that grows is copied, a block at a time.
        buffers = serving.batch * token + max(held) + 12 * self._vocabulary
        return Footprint(weight_bytes, cache, buffers, _PROGRAM_BYTES)

    def _keys_and_values(self, own: BlockCache, serving: Serving) -> int:
        tokens = padded(serving.context, _STEP)
        if own.window and self._family in _WINDOWED:
            tokens = min(tokens, own.window + serving.batch)
        width = own.latent if own.latent and self._family in _LATENT else own.expanded
        return self._value_bytes * tokens * (width + self._indexer)
