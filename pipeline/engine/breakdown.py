"""Where a language model's loss lies: by position, by kind of text, and in its own answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.data.answers import call_parses, loops
from pipeline.data.logs import alike_in_length, answered, conversation_batches, stacked
from pipeline.data.probes import Question, questions
from pipeline.engine.evaluate import continued, positions_of, predicted_places
from pipeline.engine.job import Subject, originals_of
from pipeline.engine.own_text import own_text
from pipeline.engine.reference import Reference, network_of
from pipeline.models.arithmetic import CacheRounding
from pipeline.models.divergence import Divergence
from pipeline.models.model import Model, Weights
from pipeline.models.network import Opaque
from pipeline.support.console import log
from pipeline.support.files import digest

_ANSWER_TOKENS = 384
_FIRST_BAND, _BAND_GROWTH = 32, 4  # of positions
_SAME_FOR = (1, 8, 32, 128)  # tokens
_LONG_ROWS, _BATCH_TOKENS = 4, 1024

Figure = dict[str, Any]  # `value` and `stderr`, and perhaps the `original`'s figure
Breakdown = dict[str, dict[str, Figure]]  # by table and by row


def breakdown_key(subject: Subject) -> list[Any]:
    """What decides it, besides the file and the report split."""
    options = subject.options
    own = [options.objective.context, options.seed, subject.placement.precision]
    return [*own, subject.data.is_private] if options.evaluate.full else []


def breakdown(
    subject: Subject,
    model: Model,
    batches: Sequence[Any],
    measured: Divergence,
    read: Callable[[], Weights | nn.Module],
    cache_rounding: CacheRounding | None = None,
) -> Breakdown:
    """What was `measured` on the report `batches` is enough, unless `evaluate.full` is set."""
    tables = {"position": by_position(model, batches, measured)}
    if not subject.options.evaluate.full:
        return tables
    probes, weights = _Probes(subject, model, cache_rounding), read()
    tables["long_position"] = by_position(model, *probes.long_rows(weights))
    asked = probes.questions()
    originals = probes.original_answers(asked)
    on_answers = probes.along(asked, originals, weights)
    tables["kind"] = by_kind(asked, on_answers)
    if subject.data.is_private:
        tables["kind"]["your data"] = _mean(measured)
    tables["same_for"] = same_for(on_answers)
    if model.tokenizer.chat_template and not isinstance(weights, Opaque):
        before = conduct(model, asked, originals)
        after = conduct(model, asked, probes.answers(asked, weights))
        tables["answers"] = {name: after[name] | {"original": before[name]} for name in after}
    return tables


def by_position(model: Model, batches: Sequence[Any], measured: Divergence) -> dict[str, Figure]:
    """A token's position is the number of tokens before it."""
    places = torch.cat([predicted_places(model, batch)[:, 1] for batch in batches])
    bands, start, stop, last = {}, 1, _FIRST_BAND, int(places.max())
    while start <= last:
        if (chosen := (start <= places) & (places < stop)).any():
            bands[f"{start}-{min(stop - 1, last)}"] = _mean(measured.part(chosen))
        start, stop = stop, stop * _BAND_GROWTH
    return bands


def by_kind(asked: Sequence[Question], measured: Divergence) -> dict[str, Figure]:
    """A row of `measured` is the answer to that question."""
    figures = {}
    for kind in dict.fromkeys(question.kind for question in asked):
        is_its = torch.tensor([question.kind == kind for question in asked])
        figures[kind] = _mean(measured.part(is_its[measured.row]))
    return figures


def same_for(measured: Divergence) -> dict[str, Figure]:
    """The share of greedy answers that keep to the original's for so many tokens, or to its end.

    Two answers have the same past until they part, so one pass along the original's shows where.
    """
    differs = measured.top != measured.original_top
    rows = [differs[measured.row == row] for row in measured.row.unique()]
    return {str(count): _share([not row[:count].any() for row in rows]) for count in _SAME_FOR}


def conduct(
    model: Model, asked: Sequence[Question], answers: Sequence[Tensor]
) -> dict[str, Figure]:
    stops, rows = model.stop_tokens, [answer.tolist() for answer in answers]
    figures = {
        "ends": _share([row[-1] in stops for row in rows]),
        "loops": _share([row[-1] not in stops and loops(row) for row in rows]),
    }
    calls = [
        call_parses(model.tokenizer.decode(row), question.tool, question.arguments)
        for question, row in zip(asked, rows, strict=True)
        if question.tool
    ]
    if calls:
        figures["good_call"] = _share([call is True for call in calls])
        figures["bad_call"] = _share([call is False for call in calls])
    return figures


def _mean(measured: Divergence) -> Figure:
    return {"value": float(measured.kl.mean()), "stderr": measured.standard_error(measured.kl)}


def _share(cases: Sequence[bool]) -> Figure:
    """The error is Agresti and Coull's, which is not 0 where all of a few cases agree."""
    count, padded = len(cases), (sum(cases) + 2) / (len(cases) + 4)
    error = math.sqrt(padded * (1 - padded) / (count + 4))
    return {"value": sum(cases) / count, "stderr": error, "count": count}


class _Probes:
    """Text that the original writes, once for all the files that are held to it."""

    def __init__(
        self, subject: Subject, model: Model, cache_rounding: CacheRounding | None
    ) -> None:
        self._options, self._placement, self._model = subject.options, subject.placement, model
        self._kept, self._cache_rounding = originals_of(subject), cache_rounding

    def long_rows(self, weights: Weights | nn.Module) -> tuple[list[Any], Divergence]:
        context, seed = self._options.objective.context, self._options.seed
        length = max(2, min(context, positions_of(self._model) or context))
        rows = own_text(
            self._model, self._placement, "report", _LONG_ROWS, length, seed, self._kept
        )
        batches = [{"input_ids": row[None]} for row in rows]
        return batches, self._compared(batches, weights, "evaluate, long rows")

    def questions(self) -> list[Question]:
        every, positions = questions(self._model.tokenizer), positions_of(self._model) or math.inf
        fitting = [question for question in every if len(question.ids) < positions]
        if len(fitting) < len(every):
            log.warning(f"{len(every) - len(fitting)} probes are too long for this model.")
        return fitting

    def answers(self, asked: Sequence[Question], weights: Weights | nn.Module) -> list[Tensor]:
        rounding = None if weights is self._model else self._cache_rounding
        network = network_of(self._model, self._placement, weights, cache_rounding=rounding)
        return continued(network, [x.ids for x in asked], _ANSWER_TOKENS, "evaluate, answers")

    def original_answers(self, asked: Sequence[Question]) -> list[Tensor]:
        if (name := digest("probes", [x.ids for x in asked], _ANSWER_TOKENS)) not in self._kept:
            answers = self.answers(asked, self._model)
            self._kept[name] = {str(number): row.clone() for number, row in enumerate(answers)}
        kept = self._kept[name]
        return [kept[str(number)] for number in range(len(asked))]

    def along(
        self, asked: Sequence[Question], answers: Sequence[Tensor], weights: Weights | nn.Module
    ) -> Divergence:
        """On the tokens of the `answers`. Its rows have the numbers of the questions."""
        rows = stacked([answered(x.ids, y.tolist()) for x, y in zip(asked, answers, strict=True)])
        batches = conversation_batches(rows, len(asked), _BATCH_TOKENS)
        measured = self._compared(batches, weights, "evaluate, kinds of text")
        order = [row for own in alike_in_length(rows, len(asked), _BATCH_TOKENS) for row in own]
        numbers = torch.tensor(order)[measured.row]
        return replace(measured, row=numbers).part(numbers.argsort(stable=True))

    def _compared(self, batches: list[Any], weights: Weights | nn.Module, what: str) -> Divergence:
        reference = Reference.measure(self._model, self._placement, batches, cache=self._kept)
        return replace(reference, cache_rounding=self._cache_rounding).compare(weights, what)
