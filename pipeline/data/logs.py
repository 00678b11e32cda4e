"""Rows from a chat log: each is one conversation as the model is served it, scored on its answers.

What a conversation's start shares with an earlier one, as a system prompt does, is *repeated*. It
is run, since the answers depend on it. It is not scored, and counts towards no statistic.
"""

import bisect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import tee
from typing import Any

import torch
from torch import Tensor

from pipeline.data.chats import common_length
from pipeline.data.documents import Document
from pipeline.data.sources import Example, Source
from pipeline.data.text import FEWER_ROWS, TOKEN_CHARACTERS, start_token
from pipeline.support.errors import UserError
from pipeline.support.kinds import ROLES, Role

_LONGEST = 8  # times data.length: where a conversation is cut
_MOST_WORK = 3  # times its tokens: the most that a split runs, repeats included
# Conversations in a split, whose standard error is over them: if the log has enough, and if not.
_FEW, _FEWEST = 4, 2
_MOST_PADDING = 0.1  # of a batch's longest row


@dataclass(frozen=True)
class Conversation:
    ids: Tensor  # [tokens]
    roles: Tensor  # [tokens]: a `Role` for each

    @property
    def size(self) -> float:
        """How much of a split it fills, in tokens."""
        return max(int((self.roles != Role.REPEATED).sum()), len(self.ids) / _MOST_WORK)


def answered(prompt: list[int], answer: list[int]) -> Conversation:
    roles = [Role.CONTEXT] * len(prompt) + [Role.SCORED] * len(answer)
    return Conversation(torch.tensor(prompt + answer), torch.tensor(roles, dtype=torch.int8))


def conversation_rows(
    examples: Iterable[Example],
    source: Source,
    tokenizer: Any,
    counts: Mapping[str, int],
    length: int,
    positions: int | None,
    seen: list[list[int]],
) -> tuple[dict[str, dict[str, Tensor]], list[Example]]:
    """Each split's rows, worth its count of `length` tokens, and the examples that they hold.

    An example's value is a `Document`. The model takes `positions` tokens. `seen` holds the ids of
    earlier conversations in order, and gets these too.
    """
    longest = min(_LONGEST * length, positions if positions and positions > 0 else torch.inf)
    used = list[Example]()

    def read() -> Iterator[Conversation]:
        for example in examples:
            if conversation := _conversation(example.value, source, tokenizer, int(longest), seen):
                used.append(example)
                yield conversation

    first, again = tee(read())
    if not (dealt := _dealt(first, counts, length)):
        everything, needed = list(again), sum(counts.values()) * length
        tokens, fewest = sum(len(each.ids) for each in everything), _fewest(counts.values())
        if tokens < needed or len(everything) < fewest:
            raise UserError(
                f"{source.name} holds {tokens:,} tokens in {len(everything):,} conversations, and "
                f"{needed:,} in at least {fewest} are needed. Give more; or {FEWER_ROWS}, or "
                "data.length; or leave data.path out to let the model write its own."
            )
        source.note("without its repeats the data is shorter than asked, so every split is smaller")
        dealt = _shared_out(everything, counts)
    sizes = (f"{len(own):,} in the {split} split" for split, own in dealt.items())
    source.record("conversations", *sizes)
    return {split: stacked(own) for split, own in dealt.items()}, used


def _fewest(counts: Iterable[int]) -> int:
    return sum(min(count, _FEWEST) for count in counts)


def _dealt(
    conversations: Iterator[Conversation], counts: Mapping[str, int], length: int
) -> dict[str, list[Conversation]] | None:
    """To one split after the other. None if they run out."""
    dealt: dict[str, list[Conversation]] = {split: [] for split in counts}
    for split, count in counts.items():
        size = 0.0
        while size < count * length or len(dealt[split]) < min(count, _FEW):
            if (conversation := next(conversations, None)) is None:
                return None
            dealt[split].append(conversation)
            size += conversation.size
    return dealt


def _shared_out(
    conversations: list[Conversation], counts: Mapping[str, int]
) -> dict[str, list[Conversation]]:
    """Each split gets its fewest, and its share of the others. The first gets what is over."""
    spare, total = len(conversations) - _fewest(counts.values()), sum(counts.values())
    sizes = [_fewest([count]) + spare * count // total for count in counts.values()]
    sizes[0] += len(conversations) - sum(sizes)
    remaining = iter(conversations)
    return {k: [next(remaining) for _ in range(n)] for k, n in zip(counts, sizes, strict=True)}


def _conversation(
    document: Document, source: Source, tokenizer: Any, longest: int, seen: list[list[int]]
) -> Conversation | None:
    if document.pictures:
        source.note("rows with pictures are left out, since the first rows have none. Shuffle them")
        return None
    text, start = document.text[: longest * TOKEN_CHARACTERS], start_token(tokenizer)

    def tokens(part: str) -> list[int]:
        ids = tokenizer(part, add_special_tokens=False, verbose=False).input_ids
        return ids if ids[: len(start)] == start else start + ids

    if len(ids := tokens(text)) > longest:
        source.note(f"conversations are cut after {longest:,} tokens")
        ids = ids[:longest]
    roles = torch.full((len(ids),), Role.CONTEXT, dtype=torch.int8)
    if not (answers := document.chat.answers() if document.chat else []):
        source.note("rows with no turn of the assistant are scored on all their text")
        roles[:] = Role.SCORED
    for span in answers:
        first, stop = (common_length(ids, tokens(text[:at])) for at in span)
        roles[first : stop + 1] = Role.SCORED  # with the token that ends the turn
        if stop == len(ids):
            break
    place = bisect.bisect(seen, ids)  # the longest common start is that with a neighbour
    shared = [(common_length(ids, other), other) for other in seen[max(0, place - 1) : place + 1]]
    roles[: max([1, *(count for count, _ in shared)])] = Role.REPEATED
    # A log of requests holds a conversation again each time that it has grown.
    if any(count == min(len(ids), len(other)) for count, other in shared):
        source.note("a conversation that starts with another, or is its start, is passed over")
    elif not (roles == Role.SCORED).any():
        source.note(f"conversations with no new answer in {longest:,} tokens are left out")
    else:
        seen.insert(place, ids)
        source.show(document.text)
        return Conversation(torch.tensor(ids), roles)
    return None


def stacked(conversations: list[Conversation]) -> dict[str, Tensor]:
    """A row is padded with its own start. No earlier token sees that, so it needs no mask."""
    width = max(len(each.ids) for each in conversations)
    ids = [each.ids.repeat(-(-width // len(each.ids)))[:width] for each in conversations]
    roles = [each.roles for each in conversations]
    padded = torch.nn.utils.rnn.pad_sequence(roles, True, Role.PADDING)
    return {"input_ids": torch.stack(ids), ROLES: padded}


def lengths(rows: Mapping[str, Tensor]) -> Tensor:
    return (rows[ROLES] != Role.PADDING).sum(1)


def alike_in_length(rows: Mapping[str, Tensor], most: int, tokens: int) -> list[list[int]]:
    """The rows' numbers, in batches that need little padding. Each starts with its longest."""
    sizes, batches = lengths(rows).tolist(), list[list[int]]()
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        width = sizes[batches[-1][0]] if batches else torch.inf
        is_too_short = sizes[row] < (1 - _MOST_PADDING) * width
        if is_too_short or len(batches[-1]) >= min(most, tokens // width):
            batches.append([])
        batches[-1].append(row)
    return sorted(batches, key=min)


def conversation_batches(
    rows: Mapping[str, Tensor], most: int, tokens: int
) -> list[dict[str, Tensor]]:
    """Each of `most` rows and `tokens` tokens at most, unless one row is longer."""
    sizes = lengths(rows)
    return [
        {name: values[own, : sizes[own[0]]] for name, values in rows.items()}
        for own in alike_in_length(rows, most, tokens)
    ]
