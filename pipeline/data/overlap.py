"""Passes over what was read before, so that no split repeats another."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from pipeline.data.sources import Example, Source

_MOST_REPEATS = 100_000  # in a row, after which the data is taken to hold nothing new
_LINE = 20  # letters: two texts may well share a shorter line by chance
_PASSAGE = 64  # letters: two texts share no longer passage by chance
_NEAR_COPY = 0.9  # the share of a row that is in passages read before
_HELD_LINES = 200  # at most, while the passages that start in the first are incomplete


def unseen(
    examples: Iterable[Example], source: Source, earlier: Sequence[Example] = ()
) -> Iterator[Example]:
    """Each text once, however it is wrapped, spaced or capitalized, and none from `earlier`."""
    contents = {example.content for example in earlier}
    pictures = {picture.digest for example in earlier for picture in example.pictures}
    before, lines = "".join(map(_letters, earlier)), set[str]()
    in_a_row = 0
    for example, letters, shared in _compared(examples, set(_passages(before))):
        is_long = len(letters) >= _LINE or len(letters.encode()) >= 1.5 * _LINE  # as in Chinese
        is_known = is_long and (letters in lines or letters in before)
        if example.whole:
            is_near = is_known or shared > _NEAR_COPY * len(letters)
            repeated = example.content in contents or (is_near and not example.exact)
            repeated |= any(picture.digest in pictures for picture in example.pictures)
        elif letters:
            repeated = is_known or 2 * shared >= min(len(letters), _PASSAGE)
        else:  # a blank line goes with the line before it
            repeated = in_a_row > 0
        contents.add(example.content)
        lines.add(letters)
        in_a_row = in_a_row + 1 if repeated else 0
        if not repeated:
            yield example
            continue
        if earlier:
            source.note("repeats, and what the fit or search split also holds, are passed over")
        else:
            source.note("repeats are passed over, so that the splits share nothing")
        if in_a_row == _MOST_REPEATS:
            return


def _compared(examples: Iterable[Example], known: set[int]) -> Iterator[tuple[Example, str, int]]:
    """Each with its letters, and how many of those lie in a passage that came before.

    A passage of running text goes on over line ends, so a line waits for those after it.
    """
    held = deque[tuple[Example, str]]()
    marks, tail = bytearray(), ""  # a mark for each letter that is held, and the last letters

    def release() -> tuple[Example, str, int]:
        example, letters = held.popleft()
        shared = sum(marks[: len(letters)])
        del marks[: len(letters)]
        return example, letters, shared

    for example in examples:
        held.append((example, letters := _letters(example)))
        text = letters if example.whole else tail + letters
        marks.extend(bytes(len(letters)))
        for start, passage in enumerate(_passages(text), len(marks) - len(text)):
            if passage in known and start >= 0:
                marks[start : start + _PASSAGE] = b"\1" * _PASSAGE
            known.add(passage)
        tail = "" if example.whole else text[1 - _PASSAGE :]
        while held and (len(marks) - len(held[0][1]) >= len(tail) or len(held) > _HELD_LINES):
            yield release()
    while held:
        yield release()


def _letters(example: Example) -> str:
    return re.sub(r"[\W_]+", "", example.text.casefold())


def _passages(letters: str) -> Iterator[int]:
    return (hash(letters[at : at + _PASSAGE]) for at in range(len(letters) - _PASSAGE + 1))
