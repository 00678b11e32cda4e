"""The fit, search and report splits of the user's data, or of stand-ins for it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any

from torch import Tensor

from pipeline.data.arrays import holds_arrays
from pipeline.data.documents import as_example, logged_chats
from pipeline.data.examples import padded_rows, separate_examples
from pipeline.data.logs import conversation_rows
from pipeline.data.mixed import PictureEncoder, PictureRow, has_pictures, mixed_rows
from pipeline.data.overlap import unseen
from pipeline.data.pictures import Vision
from pipeline.data.sources import Example, Source, open_source
from pipeline.data.text import FEWER_ROWS, causal_examples, packed_rows
from pipeline.support.errors import UserError
from pipeline.support.kinds import DataKind
from pipeline.support.tensorfiles import tensors_digest

Rows = dict[str, Tensor]  # the keyword arguments of `forward`, each [rows, ...]


@dataclass(frozen=True)
class DataSpec:
    path: str | None
    report_path: str | None
    column: str | None
    samples: int
    search_samples: int
    report_samples: int
    length: int
    seed: int
    exclude: tuple[Path, ...] = ()  # folders that are never data
    processor: Mapping[str, Any] | None = None  # settings for a model's image processor
    prompts: Sequence[str] = ()  # an embedding model's


@dataclass(frozen=True)
class Splits:
    rows: dict[str, Rows]  # by split
    notes: list[str]  # they are published, so they hold no path, name or text of the data
    description: str  # for the log alone, since it names files and columns
    pictures: dict[str, list[PictureRow]] = field(default_factory=dict)  # further rows, by split
    picture_files: tuple[Path, ...] = ()  # that the rows name
    example: str = ""  # for a dry run alone, since it quotes the data

    def digest(self) -> str:
        """Of every row as the model gets it."""
        pictured = (row.batch() for rows in self.pictures.values() for row in rows)
        return tensors_digest(chain(self.rows.values(), pictured))


def read_splits(
    options: DataSpec, kind: DataKind, preprocessor: Any, config: Any, vision: Vision | None = None
) -> Splits:
    """`preprocessor` is the model's tokenizer or image processor. No path gives stand-ins."""
    reader = _SplitReader(options, kind, preprocessor, config, vision)
    source = open_source(options.path, options.column, options.exclude)
    sources = [source]
    counts = {"fit": options.samples, "search": options.search_samples}
    if options.report_path:
        report = open_source(options.report_path, options.column, options.exclude)
        report.title = "The report data"
        sources.append(report)
        source.leave_out_copies(report.files)
    else:
        counts["report"] = options.report_samples
    rows, pictures, used = reader.take(source, counts)
    if options.report_path:
        own_rows, own_pictures, _ = reader.take(report, {"report": options.report_samples}, used)
        rows, pictures = rows | own_rows, pictures | own_pictures
    notes = [note for source in sources for note in source.notes()]
    description = "\n".join(source.description() for source in sources)
    files = sorted({file for source in sources for file in source.picture_files})
    quotes = (f"{what}: {text!r}" for source in sources for what, text in source.quotes.items())
    return Splits(rows, notes, description, pictures, tuple(files), "\n".join(quotes))


def read_report_split(
    options: DataSpec, kind: DataKind, preprocessor: Any, config: Any, vision: Vision | None = None
) -> Splits:
    """`report_path` alone, for a model that writes its other splits itself."""
    alone = replace(options, path=options.report_path, report_path=None)
    alone = replace(alone, samples=0, search_samples=0)
    return read_splits(alone, kind, preprocessor, config, vision)


def _require_words(splits: Mapping[str, Tensor], source: Source, tokenizer: Any) -> None:
    for split, ids in splits.items():
        if not any(map(str.isalnum, tokenizer.decode(ids.flatten(), skip_special_tokens=True))):
            raise UserError(
                f"The {split} split of {source.name} holds no words, only blank space or signs. "
                "Give a file with text in it."
            )


@dataclass(frozen=True)
class _SplitReader:
    options: DataSpec
    kind: DataKind
    preprocessor: Any
    config: Any
    vision: Vision | None
    conversations: list[list[int]] = field(default_factory=list)  # the ids of those read so far

    def examples(self, source: Source, earlier: Sequence[Example] = ()) -> Iterator[Example]:
        length, seed = self.options.length, self.options.seed
        if self.kind.is_packed:
            examples = causal_examples(source, self.preprocessor, seed, self.vision)
        else:
            model, prompts = (self.kind, self.preprocessor, self.config), self.options.prompts
            examples = separate_examples(source, *model, length, seed, prompts, earlier)
        return unseen(examples, source, earlier)

    def take(
        self, source: Source, counts: dict[str, int], earlier: Sequence[Example] = ()
    ) -> tuple[dict[str, Rows], dict[str, list[PictureRow]], list[Example]]:
        """Rows, dealt to the splits in order: those without pictures, those with them, and the
        examples that they hold. They are the first rows, or a sample of a chat log.
        """
        counts = {split: count for split, count in counts.items() if count}
        total, examples = sum(counts.values()), self.examples(source, earlier)
        try:
            if self.vision and not holds_arrays(source):
                examples, ahead = tee(examples)
                if has_pictures(ahead, self.preprocessor, total * self.options.length):
                    encoder = self._encoder(self.vision)
                    texts, pictures, used = mixed_rows(examples, source, encoder, counts)
                    return {split: {"input_ids": texts[split]} for split in texts}, pictures, used
                examples = (example for example in examples if not example.pictures)
            if log := self._conversations(source, counts, earlier):
                return log[0], {}, log[1]
            if self.kind.is_packed:
                ids, used = packed_rows(
                    examples, source, self.preprocessor, total, self.options.length
                )
                parts = dict(zip(counts, ids.split(list(counts.values())), strict=True))
                if not holds_arrays(source):
                    _require_words(parts, source, self.preprocessor)
                    if any(example.exact for example in used):
                        source.note("chats among plain text are read as text, and scored in full")
                return {split: {"input_ids": parts[split].clone()} for split in parts}, {}, used
            if len(used := list(islice(examples, total))) < total:
                raise UserError(
                    f"{source.name} holds {len(used):,} examples, and {total:,} are needed. Give "
                    f"more, or {FEWER_ROWS}."
                )
        except UserError as error:  # what was left out may be the cause
            raise UserError("\n".join([str(error), *source.notes()])) from None
        rows, remaining = {}, iter(used)
        for split, count in counts.items():
            own = list(islice(remaining, count))
            rows[split] = padded_rows(own, source, self.kind, self.preprocessor, self.config)
        return rows, {}, used

    def _conversations(
        self, source: Source, counts: dict[str, int], earlier: Sequence[Example]
    ) -> tuple[dict[str, Rows], list[Example]] | None:
        """None unless the source is a chat log for a causal model."""
        tokenizer, length = self.preprocessor, self.options.length
        if not self.kind.is_packed or holds_arrays(source):
            return None
        if not (chats := logged_chats(source, tokenizer, self.options.seed, self.vision)):
            return None
        examples = unseen((as_example(chat, chat) for chat in chats), source, earlier)
        return conversation_rows(
            examples, source, tokenizer, counts, length, self._positions, self.conversations
        )

    @property
    def _positions(self) -> int | None:
        return getattr(self.config, "max_position_embeddings", None)

    def _encoder(self, vision: Vision) -> PictureEncoder:
        settings, length, positions = (
            self.options.processor or {},
            self.options.length,
            self._positions,
        )
        return PictureEncoder(vision.processor, settings, length, vision.placeholder, positions)
