"""A Hugging Face tokenizer in llama.cpp's terms.

llama.cpp does not read a pre-tokenizer from the file: it has them built in, by name. The name is
found here from the tokenizer's own splitting rules, so a fine-tune or a new vocabulary with known
rules works, and unknown rules are refused.
"""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

from pipeline.data.text import adds_bos
from pipeline.errors import UserError
from pipeline.models.source import Source

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# (the patterns that split a text, in turn; whether a whole word in the vocabulary skips merging)
PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((r"\p{N}", _GPT2), False): "smollm",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "smaug-bpe",
    ((_WORDS + r"\p{N}" + _REST,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    def __init__(self, source: Source) -> None:
        self.source, self.tokenizer = source, source.tokenizer
        self.notes: list[str] = []
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        self.spec = json.loads(backend.to_str()) if backend else {"model": {"type": "Python"}}
        model = self.spec["model"]
        if model["type"] != "BPE":
            raise _refusal(f"is of type {model['type']}")
        self.merges = [m.split(" ") if isinstance(m, str) else m for m in model["merges"]]
        self.splitters = _steps(self.spec["pre_tokenizer"], "pretokenizers")
        self.normalizers = _steps(self.spec["normalizer"], "normalizers")
        self.byte_level = any(step["type"] == "ByteLevel" for step in self.splitters)
        self.pre_tokenizer = self._pre_tokenizer() if self.byte_level else "default"
        self.space_prefix = not self.byte_level and self._space_prefix()
        self.tokens, self.types = self._token_list()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self.tokenizer
        writer.add_tokenizer_model("gpt2" if self.byte_level else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.byte_level:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:
            writer.add_token_scores(self._scores())
        writer.add_add_space_prefix(self.space_prefix)
        writer.add_add_bos_token(adds_bos(tokenizer))
        writer.add_add_eos_token(tokenizer("a").input_ids[-1:] == [tokenizer.eos_token_id])
        for kind, token in self._special_tokens().items():
            getattr(writer, f"add_{kind}_token_id")(token)
        template = tokenizer.chat_template
        if isinstance(template, dict):
            template = [{"name": name, "template": text} for name, text in template.items()]
        if template:
            writer.add_chat_template(template)

    def _special_tokens(self) -> dict[str, int]:
        ids = {k: getattr(self.tokenizer, f"{k}_token_id") for k in ("bos", "eos", "unk", "pad")}
        if ids["bos"] is None:
            ids["bos"] = self.source.config.bos_token_id
        # llama.cpp stops at three ids: end of text, of turn and of message.
        stops = [token for token in self.source.stop_tokens if token != ids["eos"]]
        ids.update(zip(("eot", "eom"), stops, strict=False))
        return {k: t for k, t in ids.items() if t is not None and 0 <= t < len(self.tokens)}

    def _token_list(self) -> tuple[list[str], list[TokenType]]:
        """One token for each row of the embedding."""
        rows, vocab = self.source.embedding.rows, self.tokenizer.get_vocab()
        if (count := max(vocab.values()) + 1) > rows:
            raise UserError(
                f"The tokenizer has {count} tokens, but the embedding has only {rows} rows. Resize "
                "the embedding with `resize_token_embeddings` and save the model again."
            )
        tokens, types = [f"[PAD{i}]" for i in range(rows)], [TokenType.UNUSED] * rows
        added = self.tokenizer.added_tokens_decoder
        for text, i in vocab.items():
            tokens[i] = text
            if not self.byte_level and _BYTE.fullmatch(text):
                types[i] = TokenType.BYTE
            elif not self.byte_level and i == self.tokenizer.unk_token_id:
                types[i] = TokenType.UNKNOWN
            elif i in added:
                types[i] = TokenType.CONTROL if added[i].special else TokenType.USER_DEFINED
            else:
                types[i] = TokenType.NORMAL
        return tokens, types

    def _scores(self) -> list[float]:
        """SentencePiece merges the pair of highest score: here, that of the earliest merge."""
        rank: dict[str, int] = {}
        for number, pair in enumerate(self.merges):
            rank.setdefault("".join(pair), number)
        return [-float(rank.get(token, len(self.merges))) for token in self.tokens]

    def _pre_tokenizer(self) -> str:
        for step in self.normalizers:
            if step["type"] != "NFC":
                raise _refusal(f"normalizes text with {step['type']}")
            self.notes.append("llama.cpp does not normalize text to NFC, as this tokenizer does.")
        patterns = []
        for step in self.splitters:
            if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
                patterns += [_GPT2] if step.get("use_regex", True) else []
            elif step["type"] == "Digits" and step["individual_digits"]:
                patterns.append(r"\p{N}")
            elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
                patterns.append(step["pattern"].get("Regex", ""))
            else:
                raise _refusal(f"has a pre-tokenizer that llama.cpp lacks ({step})")
        key = (tuple(patterns), bool(self.spec["model"].get("ignore_merges")))
        if key not in PRE_TOKENIZERS:
            raise _refusal(f"has a pre-tokenizer that llama.cpp lacks ({' then '.join(patterns)})")
        return PRE_TOKENIZERS[key]

    def _space_prefix(self) -> bool:
        """Check that the rules are SentencePiece's, and say whether they put a space first."""
        if not self.spec["model"].get("byte_fallback"):
            raise _refusal("is neither byte-level nor falls back on bytes")
        prefix = False
        for step in self.normalizers + self.splitters:
            if step["type"] == "Prepend" and step["prepend"] == "▁":
                prefix = True
            elif step["type"] == "Metaspace":
                prefix |= step["prepend_scheme"] != "never"
            elif step != {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                raise _refusal(f"has a step that llama.cpp lacks ({step['type']})")
        return prefix


def _steps(part: dict[str, Any] | None, children: str) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for child in part[children] for step in _steps(child, children)]


def _refusal(problem: str) -> UserError:
    return UserError(
        f"The model's tokenizer {problem}. target=llamacpp writes SentencePiece BPE, and "
        f"byte-level BPE split as {', '.join(PRE_TOKENIZERS.values())}. Use target=transformers."
    )
