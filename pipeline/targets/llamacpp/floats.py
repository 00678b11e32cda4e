"""The tensors that stay in floating point: `tensor_allows_quantization` in llama-quant.cpp."""

import math
import re

_IN_EVERY_FAMILY = (
    r"_norm\.weight|ffn_gate_inp\.|ffn_gate_tid2eid|engram_gate|altup|laurel|per_layer_model_proj|"
    r"^position_embd|^token_types|ssm_conv1d|shortconv\.conv\.|conv2d_spatial|^a\.conv1d\.|conv_dw|"
    r"^a\.gen\.wav\.quant\.|indexer\.[kq]_proj|attn_rel_b\.|"
    r"time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.|"
    r"\.position_embd|sam\.(pos_embd|neck\.|net_)|\.rel_pos|\.patch_embd|\.patch_merger|"
    r"a\.rvq\.codebook|mm\.a\.code_embd"
)
_INKLING = r"_(conv|clip|res_query)\.weight|attn_rel_bias|\.loop_"
_INDEXER = r"indexer\.(attn_q_b|attn_k|proj)"
_BY_ARCHITECTURE = {
    "clip": r"conv|pos_embd",  # our own rule: a tower's convolutions take no blocks
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_(gate|ape)|ssm_([fg]_[ab]|beta)\.|"
    r"attn_(kv_a_mqa|k_b|v_b)\.",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.|mudd_",
    "metis16": r"^depth_mem_|^cont_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "vllm-decision2": r"^decision\.",
    "xing4_0": r"hc_",
    "zaya1": r"ffn_router_|cca_conv_grp",
}


def stays_float(architecture: str, name: str, shape: tuple[int, ...]) -> bool:
    if math.prod(shape[:-1]) == 1 or not name.endswith("weight"):
        return True
    patterns = (_IN_EVERY_FAMILY, _BY_ARCHITECTURE.get(architecture))
    return any(pattern and re.search(pattern, name) for pattern in patterns)
