"""Two small training jobs to try compression on."""

import importlib.util
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pipeline.support.errors import UserError

_CONTEXT, _WIDTH = 64, 128
_MOST_TEXT_BYTES = 10_000_000
_VALIDATION_ROWS = 256


@dataclass(frozen=True)
class Exercise:
    model: nn.Module
    optimizer: Callable[[Iterable[Tensor]], torch.optim.Optimizer]
    train: tuple[Tensor, Tensor]  # inputs and labels, by sample
    validation: tuple[Tensor, Tensor]
    batch: int  # samples a step on each rank

    @staticmethod
    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits.flatten(0, -2), labels.flatten())

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        inputs, labels = self.validation
        logits = self.model(inputs)
        accuracy = float((logits.argmax(-1) == labels).float().mean())
        return {"validation_loss": float(self.loss(logits, labels)), "accuracy": accuracy}


def digit_images() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """scikit-learn's digits (Alpaydin and Kaynak, 1998) as [n, 1, 8, 8]: train and validation."""
    if importlib.util.find_spec("sklearn") is None:
        raise UserError("The digits come with scikit-learn. Run: pip install scikit-learn")
    from sklearn.datasets import load_digits

    data = load_digits()
    images, labels = torch.tensor(data.images).float()[:, None] / 8 - 1, torch.tensor(data.target)
    held = torch.arange(len(images)) % 3 == 0
    return (images[~held], labels[~held]), (images[held], labels[held])


def digits() -> Exercise:
    model = nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 64, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    return Exercise(model, lambda p: torch.optim.SGD(p, 0.03, 0.9), *digit_images(), batch=16)


class _ByteTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        for table in (self.tokens, self.places):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))

    def forward(self, ids: Tensor) -> Tensor:
        states = self.tokens(ids) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(_CONTEXT)
        for block in self.blocks:
            states = block(states, mask, is_causal=True)
        return self.head(states)


def text(path: Path) -> Exercise:
    """A two-block transformer that predicts the file's next byte. Its last tenth validates."""
    with path.open("rb") as file:
        raw = file.read(_MOST_TEXT_BYTES)
    if len(raw) < 20 * _CONTEXT:
        raise UserError(f"{path} holds {len(raw):,} bytes. Give at least {20 * _CONTEXT:,}.")
    ids, cut = torch.frombuffer(bytearray(raw), dtype=torch.uint8).long(), len(raw) * 9 // 10
    train = ids[:cut].unfold(0, _CONTEXT + 1, 1)
    held = ids[cut:].unfold(0, _CONTEXT + 1, _CONTEXT)[:_VALIDATION_ROWS]
    splits = [(rows[:, :-1], rows[:, 1:]) for rows in (train, held)]
    return Exercise(
        _ByteTransformer(), lambda p: torch.optim.AdamW(p, 3e-3), splits[0], splits[1], 8
    )
