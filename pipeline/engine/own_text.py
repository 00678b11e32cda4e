"""A language model writes its own calibration text. An instruct model mostly answers requests."""

import math
from collections.abc import Iterator
from itertools import chain, islice, repeat

import torch
from torch import Tensor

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
# For the attention cache and the logits while sampling: bytes on the host, or one part of a GPU's.
_HOST_BYTES, _DEVICE_PARTS = 1_000_000_000, 6
_MOST_REQUESTS = 32  # that are drawn for each piece
_PLAIN_EVERY = 4  # one piece in this many is no chat, since base models carry templates too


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
    piece_length, precision = math.ceil(length / pieces), placement.precision
    row_bytes = (
        cache_bytes(model, length, placement.dtype.itemsize) or 4 * model.embedding.cols * length
    )
    row_bytes += 8 * pieces * model.head.rows  # logits, and their running total
    room = _HOST_BYTES if placement.device == CPU else placement.device_bytes // _DEVICE_PARTS
    waves = torch.arange(count).chunk(math.ceil(count / max(1, room // row_bytes)))
    for number, wave in enumerate(waves):
        if (name := digest(split, number, len(wave), pieces, length, seed, precision)) not in cache:
            network, own_seed = Network(model, placement, precision=precision), int(name[:8], 16)
            with loading_blocks(network), network.experts_at_once():
                texts = write_rows(
                    network,
                    _scripts(model, split, len(wave) * pieces, piece_length, own_seed),
                    piece_length,
                    torch.Generator().manual_seed(own_seed),
                    f"calibrate, writing the {split} text, part {number + 1} of {len(waves)}",
                    model.stop_tokens,
                )
            cache[name] = {"input_ids": texts.view(len(wave), -1)[:, :length]}
        parts.append(cache[name]["input_ids"])
    return torch.cat(parts)


def _scripts(
    model: Model, split: str, count: int, length: int, seed: int
) -> list[Iterator[list[int]]]:
    tokenizer, given = model.tokenizer, getattr(model.config, "bos_token_id", None)
    starts = [i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id, given) if i is not None]
    if not starts:
        raise UserError("The model has no start token to sample text from. Give data.path.")
    # A request that filled its piece would leave the model nothing to write.
    drawn = islice(prompts(tokenizer, split, seed), _MOST_REQUESTS * count)
    requests = chain((ids for ids in drawn if len(ids) < length), repeat(starts[:1]))
    return [
        requests if tokenizer.chat_template and (number + 1) % _PLAIN_EVERY else iter([starts[:1]])
        for number in range(count)
    ]
