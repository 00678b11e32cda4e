"""A Hugging Face tokenizer in llama.cpp's terms.

llama.cpp does not read a pre-tokenizer from the file: it has them built in, by name. The name is
found here from the tokenizer's own splitting rules, so a fine-tune or a new vocabulary with known
rules works, and unknown rules are refused. The rules are tokenizer.json's, because a class in
transformers may put its own in their place.
"""

import json
import re
from collections.abc import Collection
from typing import Any

import gguf
from gguf import TokenType
from tokenizers import Tokenizer

from pipeline.models.model import Model
from pipeline.models.sources.gguf_splits import GPT2, LLAMA3, QWEN2, STOP_TEXTS, split_by_case
from pipeline.support.errors import UserError
from pipeline.support.notes import Note, caveat
from pipeline.targets.gguf_container import STOP_KEYS

_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = split_by_case(_UPPER, _LOWER, r"\p{N}")
# (the patterns that split a text, in turn; whether a whole word in the vocabulary skips merging)
PRE_TOKENIZERS = {
    ((GPT2,), False): "gpt-2",
    ((r"\p{N}", GPT2), False): "smollm",
    ((LLAMA3,), True): "llama-bpe",
    ((LLAMA3,), False): "smaug-bpe",
    ((QWEN2,), False): "qwen2",
    ((_TEKKEN,), True): "tekken",
}
_NO_SPACE = {
    "first": "puts none after a special token, or where there is one already",
    "always": "puts none where there is one already",
}
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_FIM_PAD_TEXTS = re.compile(r"<\|fim_pad\|>|<fim[-_]pad>|<PAD>|\[PAD\]")  # if that key is empty


class Vocabulary:
    def __init__(self, source: Model) -> None:
        self.source, self.tokenizer = source, source.tokenizer
        self.notes: list[Note] = []
        self.backend = self._backend()
        self.spec = json.loads(self.backend.to_str())
        model = self.spec["model"]
        if model["type"] != "BPE":
            raise _refusal(f"is of type {model['type']}")
        for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
            if model[option]:
                raise _refusal(f"has {option}={model[option]}")
        self.merges = model["merges"]  # pairs, whichever way the file spells them
        self.splitters = _steps(self.spec["pre_tokenizer"], "pretokenizers")
        self.normalizers = _steps(self.spec["normalizer"], "normalizers")
        self.byte_level = any(step["type"] == "ByteLevel" for step in self.splitters)
        self.pre_tokenizer = self._pre_tokenizer() if self.byte_level else "default"
        self.space_prefix = not self.byte_level and self._space_prefix()
        self.tokens, self.types = self._token_list()
        self.before, self.after = self._added_around_text()
        self.special_tokens = self._special_tokens()
        self._note_matching_of_added_tokens()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2" if self.byte_level else "llama")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(self.tokens)
        writer.add_token_types(self.types)
        if self.byte_level:
            writer.add_token_merges([" ".join(pair) for pair in self.merges])
        else:
            writer.add_token_scores(self._scores())
        writer.add_add_space_prefix(self.space_prefix)
        writer.add_add_bos_token(bool(self.before))
        writer.add_add_eos_token(bool(self.after))
        for kind, token in self.special_tokens.items():
            writer.add_uint32(getattr(gguf.Keys.Tokenizer, f"{kind.upper()}_ID"), token)
        template = self.tokenizer.chat_template
        if isinstance(template, dict):
            # The writer would list these in a set's order, which differs from run to run.
            names = sorted(template.keys() - {"default"})
            for name in names:
                key = gguf.Keys.Tokenizer.CHAT_TEMPLATE_N.format(name=name)
                writer.add_string(key, template[name])
            writer.add_array(gguf.Keys.Tokenizer.CHAT_TEMPLATES, names)
            template = template.get("default")
        if template:
            writer.add_chat_template(template)

    def _backend(self) -> Tokenizer:
        assert self.source.checkpoint
        path = self.source.checkpoint.folder / "tokenizer.json"
        if path.is_file():
            backend = Tokenizer.from_file(str(path))
        elif hasattr(self.tokenizer, "backend_tokenizer"):
            backend = Tokenizer.from_str(self.tokenizer.backend_tokenizer.to_str())
        else:
            raise _refusal("is written in Python")
        backend.no_padding()
        backend.no_truncation()
        # tokenizer_config.json may add tokens that tokenizer.json lacks.
        known = backend.get_added_tokens_decoder()
        for i, token in sorted(self.tokenizer.added_tokens_decoder.items()):
            if i not in known and i < self.source.embedding.rows:
                backend.add_tokens([token])
        return backend

    def _added_around_text(self) -> tuple[list[int], list[int]]:
        """The ids that the post-processor puts before a text, and after it."""
        encoding = self.backend.encode("a")
        places = [i for i, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        before, after = encoding.ids[: places[0]], encoding.ids[places[-1] + 1 :]
        if lost := before[1:] + after[:-1]:
            self._note("llama.cpp adds only one token at each end of a text, and leaves out", lost)
        return before[:1], after[-1:]

    def _special_tokens(self) -> dict[str, int]:
        ids = {k: getattr(self.tokenizer, f"{k}_token_id") for k in ("bos", "eos", "unk", "pad")}
        for kind, added in (("bos", self.before), ("eos", self.after)):
            if added and ids[kind] not in (None, *added):
                self._note(f"The file's {kind}_token, in chat templates too, is the added", added)
            ids[kind] = added[0] if added else ids[kind]
        if ids["bos"] is None:
            ids["bos"] = self.source.config.bos_token_id
        valid = range(len(self.tokens))
        ids = {kind: token for kind, token in ids.items() if token in valid}
        stops = [token for token in dict.fromkeys(self.source.stop_tokens) if token in valid]
        by_text = {i for i, text in enumerate(self.tokens) if STOP_TEXTS.fullmatch(text)}
        # The keys go first to the tokens that llama.cpp would not know by their text.
        waiting = sorted((i for i in stops if i != ids.get("eos")), key=lambda i: i in by_text)
        ids.update(zip([key for key in STOP_KEYS if key not in ids], waiting, strict=False))
        stopping = by_text | {ids[key] for key in STOP_KEYS if key in ids}
        if "fim_pad" not in ids:
            stopping |= {i for i, text in enumerate(self.tokens) if _FIM_PAD_TEXTS.fullmatch(text)}
        if lost := set(stops) - stopping:
            self._note("GGUF has no room for more stop tokens, so llama.cpp runs on past", lost)
        if extra := stopping - set(stops):
            self._note("Unlike the source, llama.cpp ends a generation at", extra)
        return ids

    def _note_matching_of_added_tokens(self) -> None:
        added, normalizer = self.backend.get_added_tokens_decoder(), self.backend.normalizer
        for option in ("lstrip", "rstrip", "single_word", "normalized"):
            ids = [i for i, token in added.items() if getattr(token, option)]
            if option == "normalized":  # matters only if the normalizer changes the token
                normalize = normalizer.normalize_str if normalizer else str
                ids = [i for i in ids if normalize(self.tokens[i]) != self.tokens[i]]
            if ids:
                self._note(f"llama.cpp ignores {option}=true, so ids may differ around", ids)

    def _note(self, words: str, ids: Collection[int]) -> None:
        texts = ", ".join(repr(self.tokens[i]) for i in sorted(ids)[:8])
        self.notes.append(
            caveat(f"{words} {texts}{f' and {len(ids) - 8} more' if len(ids) > 8 else ''}.")
        )

    def _token_list(self) -> tuple[list[str], list[TokenType]]:
        """One token for each row of the embedding."""
        rows, vocab = self.source.embedding.rows, self.backend.get_vocab()
        if (count := max(vocab.values()) + 1) > rows:
            raise UserError(
                f"The tokenizer has {count} tokens, but the embedding has only {rows} rows. Resize "
                "the embedding with `resize_token_embeddings` and save the model again."
            )
        tokens, types = [f"[PAD{i}]" for i in range(rows)], [TokenType.UNUSED] * rows
        added = self.backend.get_added_tokens_decoder()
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
            self.notes.append(
                caveat("llama.cpp does not normalize text to NFC, as this tokenizer does.")
            )
        patterns = []
        for step in self.splitters:
            if step["type"] == "ByteLevel" and not step["add_prefix_space"]:
                if step["use_regex"]:
                    patterns.append(GPT2)
            elif step["type"] == "Digits" and step["individual_digits"]:
                patterns.append(r"\p{N}")
            elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
                patterns.append(step["pattern"].get("Regex", ""))
            else:
                raise _refusal(f"has a pre-tokenizer that llama.cpp lacks ({step})")
        key = (tuple(patterns), bool(self.spec["model"].get("ignore_merges")))
        if key not in PRE_TOKENIZERS:
            raise _refusal(f"has a pre-tokenizer that llama.cpp lacks ({' then '.join(patterns)})")
        if PRE_TOKENIZERS[key] == "tekken":
            self.notes.append(
                caveat(
                    "llama.cpp splits words at combining marks (as in Hindi and Thai) and sees "
                    "case only in ASCII, so such text may get other ids than this tokenizer "
                    "gives it."
                )
            )
        return PRE_TOKENIZERS[key]

    def _space_prefix(self) -> bool:
        """Check that the rules are SentencePiece's, and say whether they put a space first."""
        if not self.spec["model"].get("byte_fallback"):
            raise _refusal("is neither byte-level nor falls back on bytes")
        prefix, vocab = False, self.spec["model"]["vocab"]
        for step in self.normalizers + self.splitters:
            if step["type"] == "Prepend" and step["prepend"] == "▁":
                prefix = True
            elif step["type"] == "Metaspace" and step["replacement"] == "▁":
                if (scheme := step["prepend_scheme"]) != "never":
                    prefix = True
                    self.notes.append(
                        caveat(
                            "llama.cpp puts a space before a text and after every special token. "
                            f"This tokenizer (prepend_scheme={scheme}) {_NO_SPACE[scheme]}."
                        )
                    )
                if step["split"] and any("▁" in token[1:] for token in vocab):
                    self.notes.append(
                        caveat("llama.cpp merges across spaces, unlike this tokenizer.")
                    )
            elif step != {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                raise _refusal(f"has a step that llama.cpp lacks ({step['type']})")
        merges = set(map(tuple, self.merges))
        pairs = ((token[:i], token[i:]) for token in vocab for i in range(1, len(token)))
        unlisted = any(a in vocab and b in vocab and (a, b) not in merges for a, b in pairs)
        if unlisted or self.spec["model"]["ignore_merges"]:
            self.notes.append(
                caveat(
                    "llama.cpp joins any two pieces that make a token, where this tokenizer "
                    "follows its own list of merges, so some words may get other ids."
                )
            )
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
