"""A tiny model of every family that both transformers and llama.cpp's converter know."""

import contextlib
import copy
import functools
import json
import os
import re
import string
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

from pipeline.targets.llamacpp import converter as converting
from pipeline.targets.llamacpp import launcher
from pipeline.targets.llamacpp.families import assumed_settings
from support import tiny

# Each family takes those that its config has.
SIZES = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 384),
    **dict.fromkeys(["hidden_size", "n_embd", "dim", "moe_intermediate_size"], 64),
    **dict.fromkeys(["intermediate_size", "intermediate_size_mlp", "ffn_hidden_size"], 128),
    **dict.fromkeys(["hidden_dim", "mamba_d_ssm"], 128),
    **dict.fromkeys(["shared_expert_intermediate_size", "shared_intermediate_size"], 96),
    **dict.fromkeys(["moe_shared_expert_intermediate_size"], 96),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers"], 4),
    **dict.fromkeys(["num_attention_heads", "n_head", "n_heads"], 4),
    **dict.fromkeys(["num_key_value_heads", "linear_num_key_heads"], 2),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 256),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["moe_num_experts", "linear_num_value_heads", "linear_num_heads"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["first_k_dense_replace", "num_dense_layers", "n_shared_experts"], 1),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "time_step_rank", "mamba_dt_rank"], 32),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"], 32),
    **dict.fromkeys(["hidden_size_per_layer_input", "laurel_rank", "index_head_dim"], 32),
    **dict.fromkeys(["head_dim", "qk_nope_head_dim", "v_head_dim", "mamba_head_dim"], 16),
    **dict.fromkeys(["mamba_d_head", "mamba_d_state", "state_size", "ssm_state_size"], 16),
    **dict.fromkeys(["mamba_n_heads", "mamba_num_heads", "qk_rope_head_dim"], 8),
    **dict.fromkeys(["mamba_chunk_size", "chunk_size"], 16),
    **dict.fromkeys(["rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"], 1e-4),
    **dict.fromkeys(["norm_eps", "norm_epsilon"], 1e-4),
    **{"n_groups": 1, "initializer_range": 0.1},
    **{"pad_token_id": 2, "bos_token_id": 0, "eos_token_id": 1},
}
LATENT = {"num_key_value_heads": 4, "head_dim": 8, "qk_nope_head_dim": 32}
MANY_EXPERTS = {"n_routed_experts": 16}  # for the usual 8 groups
CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
INKLING = {"unpadded_vocab_size": 384, "swa_num_attention_heads": 4, "swa_head_dim": 16}
INKLING |= {"swa_num_key_value_heads": 2}
ROBERTA = {"type_vocab_size": 1, "pad_token_id": 1, "eos_token_id": 2}
SHAPES = {
    "deepseek_v3": MANY_EXPERTS,
    "deepseek_v32": MANY_EXPERTS,
    "gemma3_text": {"num_hidden_layers": 6},
    "gemma4_text": {"num_hidden_layers": 6, "global_head_dim": 32}
    | dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], 378)
    | dict.fromkeys(["num_experts", "moe_intermediate_size"]),
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"d_model": 64, "max_seq_len": 256}
    | {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}}
    | {"ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_top_k": 2}},
    "dots3_note_text": {"shared_experts_intermediate_size": 64, "per_layer_config": {}}
    | {"head_dim": 40},
    "gemma3n_text": {"num_hidden_layers": 25, "num_kv_shared_layers": 5},
    "glm_moe_dsa": {"index_topk": 8},  # or a short row would not need its indexer
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "inkling2_loop_text": INKLING
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3}
    | {"n_layers_per_attn_res_block": 1},
    "inkling2_text": INKLING,
    "jamba": {"attn_layer_period": 4, "attn_layer_offset": 2},
    "lfm2": CONVOLUTIONS,
    "lfm2_moe": CONVOLUTIONS,
    "mamba2": {"num_heads": 8},
    "modernbert": {"local_attention": 8},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
    "qwen3_5_moe_text": {"head_dim": 256},  # which its usual sections of RoPE fill
    "qwen3_5_text": {"head_dim": 256},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    **dict.fromkeys(["roberta", "xlm-roberta", "camembert"], ROBERTA),
    "bert reranker": {"type_vocab_size": 1},
    "umt5": {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 2, "num_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}
TOKENIZERS = {
    "sentencepiece": r"gemma|zaya|phi3|jamba|ernie4_5|minicpm3|bitnet|internlm3",
    "wordpiece": r"bert|distilbert|nomic_bert",
    "unigram": r"xlm-roberta|camembert|umt5",
}
SPECIAL_TOKENS = ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>", "<unk>"]
SPECIAL_TOKENS += ["<|startoftext|>"]


# Settings that published models have. Each is tried in every family whose config has its keys.
SWITCHES = [
    *["tie_word_embeddings", "attention_bias", "mlp_bias", "norm_topk_prob", "use_qk_norm"],
    *["use_parallel_residual", "use_qkv_bias", "qk_layernorm", "mamba_rms_norm", "use_bias"],
    *["block_auto_adjust_ff_dim", "attention_k_eq_v", "mamba_norm_before_gate"],
]
VARIED = [
    *[{"head_dim": 32}, {"sliding_window": 8}, {"logit_scale": 0.5}, {"clip_qkv": 0.5}],
    *[{"embedding_multiplier": 3.0}, {"logits_scaling": 0.5}, {"residual_multiplier": 0.3}],
    *[{"attention_multiplier": 0.2}, {"routed_scaling_factor": 4.0}, {"route_scale": 3.0}],
    *[{"final_logit_softcapping": 1.0}, {"attn_logit_softcapping": 0.5}],
    {"n_routed_experts": 16, "n_group": 4, "topk_group": 2},
    {"classifier_pooling": "cls"},
    {"position_embedding_type": "rope"},
    {"position_embedding_type": "nope"},
    {"num_kv_shared_layers": 6, "use_double_wide_mlp": True, "num_hidden_layers": 12},
    {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    {"lm_head_multiplier": 0.5, "mlp_multipliers": [0.5, 2.0], "key_multiplier": 0.5}
    | {"attention_out_multiplier": 2.0, "attention_in_multiplier": 0.5}
    | {"ssm_multipliers": [0.5, 2.0, 0.5, 2.0, 0.5], "ssm_in_multiplier": 0.5}
    | {"ssm_out_multiplier": 2.0},
]
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 32}
ROPES = [
    YARN,
    YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    {"rope_type": "linear", "factor": 4.0},
    {"partial_rotary_factor": 0.75},
    {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
]
LIKE_LLAMA_3 = r"llama|apertus|exaone|mistral"
LONG_ROPE = {"max_position_embeddings": 4096, "original_max_position_embeddings": 256}
LONG_ROPE["rope"] = {"rope_type": "longrope", "short_factor": [2.0] * 8, "long_factor": [4.0] * 8}
ENCODERS = {
    " embedding": modeling_auto.MODEL_MAPPING_NAMES,
    " reranker": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
NO_TEXT = ("moshi", "muse_glimmer_assistant", "pocket_tts")  # they embed no text alone


@functools.cache
def known_to_both(converter):
    """Each family's class, by the name that `PROVED` gives it."""
    sources = "".join(path.read_text("utf-8") for path in Path(converter).glob("conversion/*.py"))
    registered = "".join(re.findall(r"@ModelBase.register\((.*?)\)", sources, re.DOTALL))
    uses = {"": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES} | ENCODERS
    configs = transformers.CONFIG_MAPPING
    return {
        kind + use: getattr(transformers, name)
        for use, classes in uses.items()
        for kind, name in classes.items()
        if f'"{name}"' in registered
        and "text_config" not in configs[kind].sub_configs  # it is here as its text half
        and configs[kind].model_type == kind
        and kind not in NO_TEXT
    }


def config_of(family, rope=(), **settings):
    """`rope` goes to the layers that do not slide."""
    name = family.split()[0]
    kind = transformers.CONFIG_MAPPING[name]
    declared = kind().to_dict()
    shape = {key: value for key, value in SIZES.items() if key in declared}
    if "kv_lora_rank" in declared:
        shape |= LATENT
    if family.endswith("reranker"):
        shape |= {"num_labels": 1}
    shape |= SHAPES.get(name, {}) | SHAPES.get(family, {})
    if usual := copy.deepcopy(declared.get("rope_parameters")):
        for own in [own for own in usual.values() if isinstance(own, dict)] or [usual]:
            own["rope_theta"] = own["rope_theta"] ** 0.5  # so that short rows show it
        (usual.get("full_attention") or usual).update(rope)
        shape["rope_parameters"] = usual
    assumed = assumed_settings(name, declared | shape | settings)
    return kind(**copy.deepcopy(shape | assumed | settings))


def variations(family):
    """Settings for `config_of` that can be combined, and those that must each be tried alone."""
    config = config_of(family).to_dict()
    together = [{key: not config[key]} for key in SWITCHES if key in config]
    together += [own for own in VARIED if own.keys() <= config.keys()]
    assumed = assumed_settings(config["model_type"], config)
    fixed = assumed.keys() - {"classifier_pooling"}  # which an embedding does not read
    together = [own for own in together if not own.keys() & fixed]
    if "kv_lora_rank" in config or config.get("head_dim") != 16:
        together = [own for own in together if "head_dim" not in own]
    ropes = [rope for rope in ROPES if config.get("rope_parameters")]
    ropes = [rope for rope in ropes if "mscale" not in rope or "kv_lora_rank" in config]
    ropes = [r for r in ropes if "low_freq_factor" not in r or re.match(LIKE_LLAMA_3, family)]
    ropes = [rope for rope in ropes if "mrope_section" not in rope or "qwen3_5" in family]
    if "partial_rotary_factor" not in str(config.get("rope_parameters")):
        ropes = [rope for rope in ropes if "partial_rotary_factor" not in rope]
    alone = [own for own in together if "position_embedding_type" in own]
    alone += [LONG_ROPE] if family == "phi3" else []
    return [own for own in together if own not in alone], alone + [{"rope": r} for r in ropes]


def _save_unigram(folder):
    import sentencepiece

    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        lines = iter(tiny.text().splitlines())
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines, model_writer=file, vocab_size=90, minloglevel=2
        )
    transformers.XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)


@functools.cache
def _tokenizer(kind):
    """Its files, by name."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if kind == "sentencepiece":
            tiny.save_sentencepiece(folder)
            transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        elif kind == "unigram":
            _save_unigram(folder)
        elif kind == "wordpiece":
            words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
            words += [f"##{letter}" for letter in string.ascii_lowercase]
            transformers.BertTokenizer({w: i for i, w in enumerate(words)}).save_pretrained(folder)
        else:
            tokenizer = tiny.byte_level_tokenizer()
            tokenizer.add_tokens(SPECIAL_TOKENS, special_tokens=True)
            tokenizer.save_pretrained(folder)
        return {path.name: path.read_bytes() for path in folder.iterdir()}


def save(folder, family, model_class, **settings):
    """In bf16, with norms and biases that are not trivial, so that losing one shows."""
    config = config_of(family, **settings)
    with torch.device("meta"):
        size = model_class(config).num_parameters()
    assert size < 8e6, f"{family} needs more of its sizes in SHAPES"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config)
        for parameter in model.parameters():
            parameter += (0.2 if parameter.dim() == 1 else 0.02) * torch.randn_like(parameter)
    model.to(torch.bfloat16).save_pretrained(folder)
    save_companions(folder, family)
    return folder


def save_companions(folder, family):
    kinds = [kind for kind, names in TOKENIZERS.items() if re.match(names, family)]
    for name, content in _tokenizer(kinds[0] if kinds else "bytes").items():
        (folder / name).write_bytes(content)
    if family.endswith("embedding"):
        save_pooling(folder)


def save_pooling(folder):
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate({"": "Transformer", "1_Pooling": "Pooling"}.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"embedding_dimension": 64, "pooling_mode": "mean"}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@contextlib.contextmanager
def quick_conversions(converter, launcher_file=launcher.__file__):
    """Within it, the converter starts from a process that has made its imports already."""
    script = Path(__file__).with_name("converter_server.py")
    command = [sys.executable, "-P", script, launcher_file]
    command.append(Path(converter, "convert_hf_to_gguf.py"))
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as server:

        def run(command, **_):
            print(json.dumps(command[3:]), file=server.stdin, flush=True)
            code, log = json.loads(server.stdout.readline())
            return subprocess.CompletedProcess(command, code, "", log)

        with mock.patch.object(converting, "subprocess", mock.Mock(run=run)):
            yield
