"""A served file as one of lm-eval's models. Importing this needs lm-eval."""

from collections import defaultdict
from itertools import islice
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from pipeline.targets.stored import Pair, Responder

_ANSWER_TOKENS = 256  # unless a task says otherwise


class HarnessModel(TemplateLM):
    """Every runtime gets the source tokenizer's ids, and at most `context` of them."""

    def __init__(self, served: Responder, tokenizer: Any, context: int) -> None:
        super().__init__()
        self._served, self.tokenizer, self._context = served, tokenizer, context
        self.cut = 0  # how many requests have lost their start

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if (start := self.tokenizer.bos_token_id) is None else start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> Any:
        special = add_special_tokens is not False
        return self.tokenizer(string, add_special_tokens=special, verbose=False).input_ids

    def _last(self, ids: list[int], count: int) -> list[int]:
        self.cut += len(ids) > count
        return ids[-count:] or [self.prefix_token_id]

    def _loglikelihood_tokens(self, requests: Any, **_: Any) -> list[tuple[float, bool]]:
        pairs = []
        for _texts, context, sequel in requests:
            kept = self._last(context + sequel, self._context)
            start = max(1, len(kept) - len(sequel))
            pairs.append((kept[:start], kept[start:]))
        return self._served.log_likelihoods(pairs)

    def loglikelihood_rolling(self, requests: Any, disable_tqdm: bool = False) -> list[float]:
        windows = [self._windows(*request.args) for request in requests]
        scores = iter(self._served.log_likelihoods([pair for own in windows for pair in own]))
        return [sum(score for score, _ in islice(scores, len(own))) for own in windows]

    def _windows(self, text: str) -> list[Pair]:
        ids = self.tok_encode(text, add_special_tokens=False)
        windows = get_rolling_token_windows(ids, self.prefix_token_id, self._context - 1, 1)
        return list(map(make_disjoint_window, windows))

    def generate_until(self, requests: Any, disable_tqdm: bool = False) -> list[str]:
        """Greedily, so that two models differ by their weights alone."""
        alike: dict[tuple[int, tuple[str, ...]], dict[int, list[int]]] = defaultdict(dict)
        for number, (text, settings) in enumerate(request.args for request in requests):
            asked = settings.get("max_gen_toks") or settings.get("max_new_tokens") or _ANSWER_TOKENS
            ids, until = self.tok_encode(text), settings.get("until") or ()
            count = min(asked, max(self._context - len(ids), self._context // 2))
            until = (until,) if isinstance(until, str) else tuple(filter(None, until))
            alike[count, until][number] = self._last(ids, self._context - count)
        answers = {}
        for (count, until), prompts in alike.items():
            written = self._served.continued(list(prompts.values()), count, until)
            for number, ids in zip(prompts, written, strict=True):
                text = self.tokenizer.decode(ids, skip_special_tokens=True)
                answers[number] = min([text, *(text.partition(end)[0] for end in until)], key=len)
        return [answers[number] for number in range(len(requests))]
