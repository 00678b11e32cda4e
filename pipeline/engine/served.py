"""Weights that answer lm-eval's requests in transformers' own model, a block at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from pipeline.data.logs import alike_in_length, answered, conversation_batches, stacked
from pipeline.engine.evaluate import continued
from pipeline.engine.sweep import Sweep
from pipeline.models.network import Network, spans
from pipeline.targets.stored import Pair

_BATCH_TOKENS, _SWEEP_TOKENS = 1024, 32_768


@dataclass(frozen=True)
class ServedNetwork:
    name: str
    network: Network

    @torch.no_grad()
    def log_likelihoods(self, pairs: Sequence[Pair]) -> list[tuple[float, bool]]:
        sums, misses = torch.zeros(2, len(pairs), dtype=torch.float64)
        for part in _sweeps(pairs):
            rows = stacked([answered(*pairs[number]) for number in part])
            batches = conversation_batches(rows, len(part), _BATCH_TOKENS)
            finished = Sweep(self.network, batches, "evaluate, tasks").finish()
            members = alike_in_length(rows, len(part), _BATCH_TOKENS)
            for own, predictions in zip(members, finished, strict=True):
                numbers = torch.tensor(part)[own][predictions.rows]
                for span in spans(len(numbers)):
                    with self.network.running():
                        logits = self.network.logits(predictions.values[span])
                    labels = predictions.labels[span].to(logits.device)
                    scores = logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]
                    sums.index_add_(0, numbers[span], scores.cpu().double())
                    misses.index_add_(0, numbers[span], (logits.argmax(1) != labels).cpu().double())
        return list(zip(sums.tolist(), (misses == 0).tolist(), strict=True))

    def continued(
        self, prompts: Sequence[list[int]], count: int, until: Sequence[str]
    ) -> list[list[int]]:
        return [ids.tolist() for ids in continued(self.network, prompts, count, "evaluate, tasks")]


def _sweeps(pairs: Sequence[Pair]) -> Iterator[list[int]]:
    """The pairs' numbers from the longest, as many at a time as a sweep should hold."""
    sizes = [len(context) + len(sequel) for context, sequel in pairs]
    waiting = sorted(range(len(pairs)), key=lambda number: -sizes[number])
    while waiting:
        count = max(1, _SWEEP_TOKENS // sizes[waiting[0]])
        yield waiting[:count]
        del waiting[:count]
