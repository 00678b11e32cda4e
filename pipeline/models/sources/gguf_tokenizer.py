"""The tokenizer that llama.cpp makes of a GGUF's metadata."""

from collections.abc import Mapping
from typing import Any

import transformers
from gguf import TokenType
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)
from transformers.tokenization_utils_base import generate_merges

from pipeline.models.sources.gguf_keys import Keys, NotUnderstood
from pipeline.models.sources.gguf_splits import RULES, STOP_TEXTS

PREFIX = "tokenizer.ggml."
_TEMPLATE = "tokenizer.chat_template"
_NAMED_IDS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}
# By the kind of tokenizer, the ids that llama.cpp takes where the file gives none.
_USUAL_IDS = {
    "gpt2": {"bos": 11, "eos": 11},
    "llama": {"bos": 1, "eos": 2, "unk": 0},
    "t5": {"eos": 1, "unk": 2, "pad": 0},
    "gemma4": {},
}


def read_tokenizer(metadata: Mapping[str, Any]) -> Any:
    keys = Keys(metadata, PREFIX)
    keys.require("model", *_USUAL_IDS)
    kind = keys.need("model")
    tokens = [text or f"[EMPTY_{i}]" for i, text in enumerate(keys.need("tokens"))]
    if len(set(tokens)) < len(tokens):
        raise NotUnderstood("its vocabulary has a token twice")
    types = keys.get("token_type", [TokenType.NORMAL] * len(tokens))
    given = {name: keys.get(f"{key}_token_id", -1) for key, name in _NAMED_IDS.items()}
    given = {name: i for name, i in given.items() if 0 <= i < len(tokens)}
    ids = _USUAL_IDS[kind] | given
    if kind == "gpt2":
        backend, adds_bos = _byte_level(keys, tokens)
    else:
        backend, adds_bos = _with_marked_spaces(keys, tokens, types, ids.get("unk")), kind != "t5"
    whole = _whole_tokens(tokens, types, metadata.get("general.name", ""))
    backend.add_tokens(list(whole.values()))
    adds = {
        "bos": keys.get("add_bos_token", adds_bos) or kind == "gemma4",
        "eos": keys.get("add_eos_token", kind == "t5"),
    }
    backend.post_processor = _around_text({end: ids[end] for end in adds if adds[end]}, tokens)
    keys.skip(*(key for key in keys.unread if key.endswith("_token_id")))
    keys.skip("pre", "scores", "merges", "add_sep_token", "token_type_count", "suppress_tokens")
    keys.skip("add_space_prefix", "remove_extra_whitespaces", "clean_spaces", "normalizer.nfc")
    if kind in ("gpt2", "gemma4"):
        keys.require("metaspace.prepend_scheme", "never")
    keys.skip("metaspace.prepend_scheme")
    keys.refuse_unread()
    # transformers matches a named token whole, so an ordinary one such as "!" stays unnamed.
    named = {f"{name}_token": None for name in _NAMED_IDS.values()} | {
        f"{name}_token": whole.get(i, tokens[i])
        for name, i in ids.items()
        if i in whole or (name in ("bos", "eos") and name in given and len(tokens[i]) > 1)
    }
    return transformers.TokenizersBackend(
        tokenizer_object=backend, chat_template=_chat_templates(metadata), **named
    )


def _merges(keys: Keys) -> list[tuple[str, str]]:
    cuts = ((merge, merge.index(" ", 1)) for merge in keys.need("merges"))
    return [(merge[:cut], merge[cut + 1 :]) for merge, cut in cuts]


def _byte_level(keys: Keys, tokens: list[str]) -> tuple[Tokenizer, bool]:
    """And whether it adds a first token, unless the file says."""
    if not (rule := RULES.get(keys.get("pre") or "default")):
        raise keys.refusal("pre")
    vocab = {text: i for i, text in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocab, _merges(keys), ignore_merges=rule.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend, rule.adds_bos


def _with_marked_spaces(
    keys: Keys, tokens: list[str], types: list[int], unknown: int | None
) -> Tokenizer:
    """The kinds that come from SentencePiece, which writes a space as ▁."""
    kind, vocab = keys.need("model"), {text: i for i, text in enumerate(tokens)}
    steps: list[normalizers.Normalizer] = []
    if kind == "t5":
        pieces = list(zip(tokens, keys.need("scores"), strict=False))
        backend = Tokenizer(models.Unigram(pieces, unknown))
        if keys.get("normalizer.nfc"):
            steps.append(normalizers.NFC())
        if charsmap := keys.get("precompiled_charsmap"):
            steps.append(normalizers.Precompiled(bytes(byte % 256 for byte in charsmap)))
        if keys.get("remove_extra_whitespaces"):
            steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    elif kind == "gemma4":
        backend = Tokenizer(models.BPE(vocab, _merges(keys), byte_fallback=True))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    else:
        scores = dict(zip(tokens, keys.need("scores"), strict=False))
        normal = (text for text, x in zip(tokens, types, strict=False) if x == TokenType.NORMAL)
        if len({scores[text] for text in normal}) == 1:
            raise NotUnderstood("its tokens all have one score, so their order of merging is lost")
        backend = Tokenizer(models.BPE(vocab, generate_merges(vocab, scores), byte_fallback=True))
    undo = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind != "gemma4" and keys.get("add_space_prefix", kind == "llama"):
        steps.append(normalizers.Prepend("▁"))  # also after each whole token
        undo.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(undo)
    return backend


def _whole_tokens(tokens: list[str], types: list[int], model_name: str) -> dict[int, AddedToken]:
    """By id, the tokens that are found in a text before it is split."""
    is_phi3 = any(name in model_name.lower() for name in ("phi-3", "phi3"))
    ordinary = "</s>" if "<|tool_response>" in tokens else None  # in Gemma 4, a tag of HTML
    whole = {}
    for i, (text, kind) in enumerate(zip(tokens, types, strict=False)):
        special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or bool(STOP_TEXTS.fullmatch(text))
        if (special or kind == TokenType.USER_DEFINED) and text != ordinary:
            strips = is_phi3 and text not in ("<unk>", "<s>", "<|endoftext|>")
            whole[i] = AddedToken(text, special=special, normalized=False, rstrip=strips)
    return whole


def _around_text(ends: dict[str, int], tokens: list[str]) -> Any:
    first, last = ([end] if end in ends else [] for end in ("bos", "eos"))
    special = [{"id": end, "ids": [i], "tokens": [tokens[i]]} for end, i in ends.items()]
    single, second = [*first, "$A", *last], [*first, "$B", *last]
    return processors.TemplateProcessing(single, single + second, special)


def _chat_templates(metadata: Mapping[str, Any]) -> Any:
    templates = dict(Keys(metadata, f"{_TEMPLATE}.").unread)
    if not templates:
        return metadata.get(_TEMPLATE)
    return templates | ({"default": metadata[_TEMPLATE]} if _TEMPLATE in metadata else {})
