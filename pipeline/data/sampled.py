"""Rows of tokens that the model writes itself."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from pipeline.errors import UserError
from pipeline.models.generation import continue_rows
from pipeline.models.products import Precision
from pipeline.models.source import Source

_PIECE_TOKENS = 256  # wide batches of short texts are much faster than narrow ones of long
_CACHE_BYTES = 1_000_000_000


def start_token(source: Source) -> int:
    tokenizer = source.tokenizer
    for token in (tokenizer.bos_token_id, tokenizer.eos_token_id, source.config.bos_token_id):
        if token is not None:
            return int(token)
    raise UserError("The model has no start token to sample text from. Give data.path.")


def waves(source: Source, rows: int, length: int) -> Iterator[int]:
    """How many rows to sample at a time, so that the attention cache stays near 1 GB."""
    most = max(1, _CACHE_BYTES // (4 * source.cache_values * length))
    size = math.ceil(rows / math.ceil(rows / most))
    return (min(size, rows - start) for start in range(0, rows, size))


def sampled_rows(
    source: Source, rows: int, length: int, seed: int, precision: Precision, what: str
) -> Tensor:
    """[rows, length]: texts sampled at temperature 1 from the start token, laid end to end."""
    pieces = math.ceil(length / _PIECE_TOKENS)
    prompts = torch.full((rows * pieces, 1), start_token(source))
    generator = torch.Generator().manual_seed(seed)
    network = source.network(precision=precision)
    texts = continue_rows(network, prompts, math.ceil(length / pieces), generator, what)
    return texts.view(rows, -1)[:, :length]
