"""What llama.cpp has built in about tokenizers. A GGUF only names its rule for splitting text."""

import re
from typing import NamedTuple

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SUFFIX, _LEAD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _REST = _SUFFIX + "|" + _LEAD + r"\p{L}+|", r"| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
LLAMA3, QWEN2 = _WORDS + r"\p{N}{1,3}" + _REST, _WORDS + r"\p{N}" + _REST
_QWEN35 = _SUFFIX + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_SEED = _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}\r\n]+|" + _SPACES
_BLOOM = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_IDEOGRAPHS = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _IDEOGRAPHS, r"\p{N}")
# Letters that have a case, less those that were given one since DeepSeek's list was made.
_CASED = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa"
    r"\uab30-\uab68\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)
_MARKS = r"[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_DEEPSEEK = (r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_MARKS}+", r"\s+\z", _IDEOGRAPHS, r"\p{N}+")
_DEEPSEEK3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
    + _SPACES,
)


def split_by_case(upper: str, lower: str, digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}|"
    return words + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES


_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"  # case in ASCII alone


class Rule(NamedTuple):
    patterns: tuple[str, ...]  # they split a text in turn
    whole_words: bool = False  # whether a word in the vocabulary skips merging
    adds_bos: bool = False  # unless the file says


_NAMED = {
    "default": Rule((r"[\p{P}$+<=>^~|]+", GPT2, r"\p{N}+", "[0-9]{3}")),
    "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion": Rule((GPT2,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b": Rule((r"\p{N}", GPT2)),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 lfm2 midm-2.0": Rule((LLAMA3,), True, True),
    "smaug-bpe dbrx chatglm-bpe": Rule((LLAMA3,)),
    "qwen2 deepseek-r1-qwen stablelm2 megrez kormo f2llmv2 hunyuan solar-open": Rule((QWEN2,)),
    "qwen35": Rule((_QWEN35,)),
    "seed-coder": Rule((_SEED,)),
    "tekken pixtral": Rule((split_by_case(_UPPER, _LOWER, r"\p{N}"),), True, True),
    "gpt-4o llama4 kanana2 minimax-m2": Rule(
        (split_by_case(_UPPER, _LOWER, r"\p{N}{1,3}", _SUFFIX + "?"),)
    ),
    "falcon": Rule((r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}")),
    "bloom poro-chat gpt3-finnish": Rule((_BLOOM,)),
    "viking": Rule((_BLOOM, r"\p{N}")),
    "deepseek-llm": Rule(_DEEPSEEK),
    "deepseek-coder": Rule(_CODER),
    "deepseek-v3 hunyuan-dense": Rule(_DEEPSEEK3),
}
RULES = {name: rule for names, rule in _NAMED.items() for name in names.split()}

# llama.cpp takes a token with one of these texts for a control token that ends a generation.
STOP_TEXTS = re.compile(
    r"<\|(eot_id|eom_id|im_end|end|endoftext|end_of_text|return|calls?|flush)\|>|</s>|_?<EOT>|"
    r"\[EO[ST]\]|<(eos|end_of_turn|end_of_utterance|turn\||\|tool_response)>|"
    r"<\uff5cend▁of▁sentence\uff5c>|"
    r"<\|(fim_repo|repo_name|file_sep)\|>|<(fim-repo|REPO|reponame)>"
)
