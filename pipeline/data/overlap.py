"""Keeps the same content out of two splits."""

from collections.abc import Iterable, Iterator

from pipeline.data.sources import Example, Source

_MOST_REPEATS = 10_000  # in a row, after which the data is taken to hold nothing new
_SHORT_LINE = 20  # characters: two texts may well share a shorter line by chance
_PASSAGE = 64  # characters: two texts share no longer passage by chance


def repeats_last(examples: Iterator[Example], source: Source) -> Iterator[Example]:
    """Each example once, then the repeats, for data that has too few without them."""
    distinct: dict[str, Example] = {}
    repeats, in_a_row = [], 0
    for example in examples:
        if example.whole and example.content in distinct:
            source.note("some examples occur more than once, and their repeats are read last")
            repeats.append(distinct[example.content])
            if (in_a_row := in_a_row + 1) == _MOST_REPEATS:
                break
        else:
            distinct[example.content], in_a_row = example, 0
            yield example
    yield from repeats
    yield from examples


def unseen(examples: Iterable[Example], seen: list[Example], source: Source) -> Iterator[Example]:
    """Without what is in `seen`. Running text may have been cut or wrapped at other places."""
    contents = {example.content for example in seen}
    pictures = {picture.digest for example in seen for picture in example.pictures}
    text = "".join(example.content for example in seen)
    passages = {text[i : i + _PASSAGE] for i in range(0, len(text), _PASSAGE)}
    window, repeated = "", False
    for example in examples:
        content = example.content
        if example.whole:
            repeated = content in contents or any(p.digest in pictures for p in example.pictures)
        elif content:  # a blank line goes with the line before it
            counts = repeated or not window or len(content) >= _SHORT_LINE
            window = window[1 - _PASSAGE :] + content
            starts = range(len(window) - _PASSAGE + 1)
            repeated = (counts and content in contents) or any(
                window[i : i + _PASSAGE] in passages for i in starts
            )
        if repeated:
            source.note("what the fit or search split also holds is left out of the report split")
        else:
            yield example
