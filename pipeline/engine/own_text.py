"""A language model writes its own text, to calibrate on and to learn from."""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice, repeat
from typing import Any

import torch
from torch import Tensor

from pipeline.data.conversations import turns
from pipeline.data.prompts import prompts
from pipeline.engine.sweep import loading_blocks
from pipeline.models.cache import cache_bytes
from pipeline.models.generation import write_rows
from pipeline.models.model import Model
from pipeline.models.network import Network
from pipeline.support.errors import UserError
from pipeline.support.files import digest
from pipeline.support.placement import CPU, Placement
from pipeline.support.tensorfiles import TensorCache

# Wide batches of short texts are sampled much faster than narrow ones of long texts. A chat needs
# room for its request.
_PIECE_TOKENS, _CHAT_TOKENS = 128, 256
_CONVERSATION_TOKENS = 2048  # of a row to learn from, unless data.length is more
# For the attention cache and the logits while sampling: bytes on the host, or one part of a GPU's.
_HOST_BYTES, _DEVICE_PARTS = 2**30, 6
_MOST_REQUESTS = 32  # that are drawn for each piece
_PLAIN_EVERY = 4  # one piece in this many is no chat, since base models carry templates too

Script = Iterator[list[int]]  # see `write_rows`


def own_text(
    model: Model,
    placement: Placement,
    split: str,
    count: int,
    length: int,
    seed: int,
    cache: TensorCache,
) -> Tensor:
    """[count, length]: pieces that were sampled at temperature 1, laid end to end."""
    longest = _CHAT_TOKENS if model.tokenizer.chat_template else _PIECE_TOKENS
    pieces, parts = math.ceil(length / longest), []
    piece_length = math.ceil(length / pieces)
    most = max(1, _wave_rows(model, placement, piece_length) // pieces)
    waves = torch.arange(count).chunk(math.ceil(count / most))
    for number, wave in enumerate(waves):
        scripts = partial(_requests, model, split, len(wave) * pieces, piece_length)
        what = f"calibrate, writing the {split} text, part {number + 1} of {len(waves)}"
        key = [split, number, len(wave), pieces, seed]
        texts = _written(model, placement, scripts, piece_length, key, what, cache)
        parts.append(texts.view(len(wave), -1)[:, :length])
    return torch.cat(parts)


def training_shape(model: Model, length: int, batch_tokens: int) -> tuple[int, int]:
    """The rows and the length of a batch. A conversation needs room for its answers to end."""
    if model.tokenizer.chat_template:
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
        length = max(length, min(_CONVERSATION_TOKENS, positions or _CONVERSATION_TOKENS))
    return max(1, batch_tokens // length), length


def training_rows(
    model: Model,
    placement: Placement,
    number: int,
    rows: int,
    needed: int | None,
    length: int,
    seed: int,
    cache: TensorCache,
) -> Sequence[Tensor]:
    """Batches of [rows, length]: as many as can be written at once, or as are `needed` in all."""
    count = rows * min(max(1, _wave_rows(model, placement, length) // rows), needed or sys.maxsize)
    scripts, key = partial(_conversations, model, count), ["learning", number, count, seed]
    return _written(model, placement, scripts, length, key, "learning, writing", cache).split(rows)


def start_tokens(model: Model) -> list[int]:
    """Any of them may open a text."""
    tokenizer, given = model.tokenizer, getattr(model.config, "bos_token_id", None)
    return [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id, given) if i is not None]


def _wave_rows(model: Model, placement: Placement, length: int) -> int:
    """How many rows are written at once."""
    cache = (
        cache_bytes(model, length, placement.dtype.itemsize) or 4 * model.embedding.cols * length
    )
    room = _HOST_BYTES if placement.device == CPU else placement.device_bytes // _DEVICE_PARTS
    # A power of two, since a GPU's free memory is never the same twice, and the text should be.
    return 2 ** int(math.log2(room)) // (cache + 8 * model.head.rows)


def _written(
    model: Model,
    placement: Placement,
    scripts: Callable[[int], list[Script]],
    length: int,
    key: list[Any],
    what: str,
    cache: TensorCache,
) -> Tensor:
    """[scripts, length]. The `scripts` are made from a seed."""
    if (name := digest(key, length, placement.precision)) not in cache:
        network, seed = Network(model, placement, precision=placement.precision), int(name[:8], 16)
        generator = torch.Generator().manual_seed(seed)
        with loading_blocks(network), network.experts_at_once():
            texts = write_rows(network, scripts(seed), length, generator, what, model.stop_tokens)
        cache[name] = {"input_ids": texts}
    return cache[name]["input_ids"]


def _requests(model: Model, split: str, count: int, length: int, seed: int) -> list[Script]:
    tokenizer, start = model.tokenizer, start_tokens(model)[:1]
    if not start:
        raise UserError("The model has no start token to sample text from. Give data.path.")
    # A request that filled its piece would leave the model nothing to write.
    drawn = islice(prompts(tokenizer, split, seed), _MOST_REQUESTS * count)
    requests = chain((ids for ids in drawn if len(ids) < length), repeat(start))
    return [requests if _is_chat(model, number) else iter([start]) for number in range(count)]


def _conversations(model: Model, count: int, seed: int) -> list[Script]:
    return [
        turns(model.tokenizer, model.stop_tokens, seed + number)
        if _is_chat(model, number)
        else iter([start_tokens(model)[:1]])
        for number in range(count)
    ]


def _is_chat(model: Model, number: int) -> bool:
    return bool(model.tokenizer.chat_template and (number + 1) % _PLAIN_EVERY)
