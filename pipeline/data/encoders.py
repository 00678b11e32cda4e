"""What the tasks of text encoders need besides a tokenized text: pairs, tags and masks."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

from pipeline.data.documents import Document
from pipeline.data.sources import Source
from pipeline.support.errors import UserError

IGNORED = -100  # the label that transformers leaves out of a loss
_MASKED_SHARE = 0.15
_QUERY_WORDS = 6


def as_pairs(documents: Iterator[Document], source: Source, seed: int) -> Iterator[Document]:
    """For a reranker. A lone text gets a query: words of its own, or of the text before it."""
    generator, before = random.Random(seed), list[str]()
    for document in documents:
        if document.pair or not (words := document.text.split()):
            yield document
            continue
        source.note("lone texts are given made-up queries. Give `query` and `document` columns")
        asked = generator.choice([words, before or words])
        start = generator.randint(0, max(0, len(asked) - _QUERY_WORDS))
        yield Document(" ".join(asked[start : start + _QUERY_WORDS]), document.text)
        before = words


def as_sentences(documents: Iterator[Document], prompts: Sequence[str]) -> Iterator[Document]:
    """For an embedding model, which sees each text of a pair alone. The prompts take turns."""
    turns = cycle(prompts or [""])
    for document in documents:
        for text in filter(str.strip, (document.text, document.pair or "")):
            yield replace(document, text=next(turns) + text.strip(), pair=None)


def tagged(document: Document, tokenizer: Any, length: int, config: Any) -> dict[str, list[int]]:
    """A word's tag, which is a class's name or number, belongs to its first token."""
    words, tags = list(document.words), document.label
    encoded = tokenizer(words, is_split_into_words=True, truncation=True, max_length=length)
    if tags is None:
        return dict(encoded)
    known = class_numbers(config)
    if not isinstance(tags, list) or len(tags) != len(words):
        raise UserError("A row needs a list with a tag for each word.")
    if any(str(tag).lower() not in known for tag in tags):
        names = ", ".join(config.id2label.values())
        raise UserError(f"The data has a tag that the model lacks. Use the model's: {names}.")
    owners = encoded.word_ids()
    labels = [
        IGNORED if word in (None, before) else known[str(tags[word]).lower()]
        for word, before in zip(owners, [None, *owners], strict=False)
    ]
    return dict(encoded) | {"labels": labels}


def masked(encoded: Mapping[str, list[int]], tokenizer: Any, seed: int) -> dict[str, list[int]]:
    """Some tokens are hidden, and become the labels. Equal texts get equal masks."""
    ids, special = encoded["input_ids"], set(tokenizer.all_special_ids)
    places = [at for at, token in enumerate(ids) if token not in special] or [0]
    count = max(1, round(_MASKED_SHARE * len(places)))
    hidden = set(random.Random(f"{seed} {ids}").sample(places, count))
    return dict(encoded) | {
        "input_ids": [tokenizer.mask_token_id if at in hidden else i for at, i in enumerate(ids)],
        "labels": [i if at in hidden else IGNORED for at, i in enumerate(ids)],
    }


def class_numbers(config: Any) -> dict[str, int]:
    """By the model's own name for a class, any of its synonyms, or its number; in lower case."""
    known = {str(number): number for number in range(max(2, config.num_labels))}
    for number, name in config.id2label.items():
        known |= dict.fromkeys([name.lower(), *name.lower().split(", ")], int(number))
    return known
