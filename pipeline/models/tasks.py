"""Task: which of a model's outputs are predictions, and how far apart two of them are."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.models.batches import (
    IGNORED,
    picture_token,
    roles_of,
    shows_pictures,
    split,
    values_of,
)
from pipeline.models.divergence import Divergence, accuracies, nearest, perplexities, rank_agreement
from pipeline.models.sentences import PROMPT_LENGTH, Sentences
from pipeline.support import kinds
from pipeline.support.errors import UserError, suggestion

Loss = Callable[[Any, Any], Tensor]  # the model's output and the batch


@dataclass(frozen=True)
class Predictions:
    """What a model gives for one batch, padding left out."""

    values: Tensor  # float32 [predictions, width]: logits, a regression's numbers, or head inputs
    labels: Tensor  # [predictions]
    rows: Tensor  # [predictions]: the example that each belongs to
    positions: int  # how many there were, with the padding


class Task(ABC):
    """A new task is a subclass, and an entry in `TASKS`. Nothing compares its name."""

    name: str  # as the store's keys and saved models hold it
    divergence_name: str  # what the figure that is stored as `kl` stands for
    auto_class: str | None = None  # transformers' mapping to its classes. None: the saved class
    data = kinds.LABELLED_TEXTS  # the examples that `pipeline.data` reads or stands in
    hub_tag: str | None = None  # the model card's `pipeline_tag`
    has_many_predictions = False  # in one example, each with a gradient of its own
    is_often_sure = False  # so that a few examples hold most of the curvature
    writes_text = False
    continues_text = False  # it predicts each next token, so it can write its own data
    needs_answers = False  # its decoder is fed the labels
    embeds = False  # it pools the states of a model that has no head
    ranks = False  # it scores a query with a passage

    @property
    def reported_name(self) -> str:
        """As metrics.json holds it."""
        return self.name

    def for_model(self, model: Any) -> "Task":
        """The task with the kind of data that this model takes."""
        task = copy.copy(self)
        if getattr(model, "main_input_name", "") == "pixel_values":
            task.data = kinds.LABELLED_IMAGES
        elif "TokenClassification" in type(model).__name__:
            task.data = kinds.TAGGED_WORDS
        return task

    def for_batch(self, model: Any, batch: Any) -> "Task":
        """The task, once there is a batch to look at."""
        return self

    @abstractmethod
    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        """`values` are [examples, ..., width], and `inputs` the model's keyword arguments."""

    @abstractmethod
    def divergence(self, original: Tensor, changed: Tensor) -> Tensor:
        """For each prediction."""

    @abstractmethod
    def gradient(self, original: Tensor, changed: Tensor) -> Tensor:
        """Of `divergence`, with respect to `changed`."""

    @abstractmethod
    def probe(self, values: Tensor, generator: torch.Generator) -> Tensor:
        """A random gradient whose covariance is the curvature of `divergence`."""

    def compare(self, original: Tensor, changed: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """The first fields of a `Divergence`."""
        return self.divergence(original, changed), *torch.zeros(4, len(labels))

    def classes(self, values: Tensor) -> float:
        """A label must be less than this."""
        return torch.inf

    def figures(self, measured: Divergence) -> dict[str, float]:
        """What the task's users look at, besides the divergence."""
        return {}


class Choice(Task):
    """Each prediction is the logits of a choice among classes or tokens."""

    divergence_name = "KL"

    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        if values.dim() == 1 or values.shape[-1] == 1:  # one logit, for two classes
            logit = values if values.dim() == 1 else values[..., 0]
            values = torch.stack([torch.zeros_like(logit), logit], -1)
            labels = labels.reshape(logit.shape) if _count(labels) == logit.numel() else None
        return _unpadded(values, inputs.get("attention_mask"), labels)

    def divergence(self, original: Tensor, changed: Tensor) -> Tensor:
        """KL in nats, for each prediction."""
        p, q = original.log_softmax(-1), changed.log_softmax(-1)
        # The last term keeps a NaN in `changed` from passing for a masked class.
        return (p.exp() * (p - q)).nan_to_num(0, torch.inf, 0).sum(-1) + 0 * q.amax(-1)

    def compare(self, original: Tensor, changed: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """With no label, the original's choice stands in."""
        p, q = original.log_softmax(-1), changed.log_softmax(-1)
        top, original_top = _argmax(q), _argmax(p)
        answers = labels.where(labels >= 0, original_top)[:, None]
        loss, original_loss = (-x.gather(1, answers)[:, 0] for x in (q, p))
        masked = p.isneginf() if p.min().isneginf() else None
        terms = q.neg_().add_(p).mul_(p.exp_())
        kl = (terms if masked is None else terms.masked_fill_(masked, 0)).sum(-1).clamp(min=0)
        return kl, loss, original_loss, top, original_top

    def gradient(self, original: Tensor, changed: Tensor) -> Tensor:
        return changed.softmax(-1).sub_(original.softmax(-1))

    def probe(self, values: Tensor, generator: torch.Generator) -> Tensor:
        p = values.softmax(-1)
        noise = p.sqrt().mul_(_signs(values, generator))
        return noise.sub_(p.mul_(noise.sum(-1, keepdim=True)))

    def classes(self, values: Tensor) -> float:
        return values.shape[1]

    def figures(self, measured: Divergence) -> dict[str, float]:
        agreement = {"top1": float((measured.top == measured.original_top).float().mean())}
        return agreement | accuracies(measured.top, measured.original_top, measured.label)


class Classification(Choice):
    name = "classification"
    is_often_sure = True

    @property
    def reported_name(self) -> str:
        return self.data.name

    def for_model(self, model: Any) -> Task:
        task = super().for_model(model)
        task.hub_tag = task.data.name
        return task


class MaskedLanguageModel(Choice):
    name = "masked-lm"
    data = kinds.MASKED_TEXTS
    auto_class = "MODEL_FOR_MASKED_LM_MAPPING"
    hub_tag = "fill-mask"
    has_many_predictions = True

    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        mask = inputs.get("attention_mask") if labels is None else labels != IGNORED
        return _unpadded(values, mask, labels)


class _Writing(Choice):
    has_many_predictions = writes_text = True

    def figures(self, measured: Divergence) -> dict[str, float]:
        return {"top1": super().figures(measured)["top1"]} | perplexities(measured)


class CausalLanguageModel(_Writing):
    name = "causal-lm"
    data = kinds.RUNNING_TEXT
    auto_class = "MODEL_FOR_CAUSAL_LM_MAPPING"
    hub_tag = "text-generation"
    continues_text = True

    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        ids, mask = inputs.get("input_ids"), inputs.get("attention_mask")
        real = torch.ones_like(values[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        scored = inputs[kinds.ROLES] == kinds.Role.SCORED if kinds.ROLES in inputs else real
        has_next = nn.functional.pad(real[:, :-1] & scored[:, 1:], (0, 1))
        return _unpadded(values, has_next, None if ids is None else ids.roll(-1, 1))


class SequenceToSequence(_Writing):
    name = "seq2seq"
    data = kinds.ANSWERED_TEXTS
    auto_class = "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING"
    needs_answers = True

    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        mask = inputs.get("decoder_attention_mask") if labels is None else labels != IGNORED
        return _unpadded(values, mask, labels)


class Regression(Task):
    name = "regression"
    divergence_name = "half the mean squared difference"

    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        mask = inputs.get("attention_mask")
        if values.dim() == 3 and mask is not None and mask.shape == values.shape[:2]:
            return _unpadded(values, mask, None)
        return _unpadded(values.reshape(len(values) if values.dim() else 1, -1), None, None)

    def divergence(self, original: Tensor, changed: Tensor) -> Tensor:
        """Half the mean squared difference."""
        return 0.5 * (changed - original).square().mean(1)

    def gradient(self, original: Tensor, changed: Tensor) -> Tensor:
        return (changed - original) / changed.shape[1]

    def probe(self, values: Tensor, generator: torch.Generator) -> Tensor:
        return _signs(values, generator) / values.shape[1] ** 0.5


class Undecided(Regression):
    """Of a plain module that has met no data yet. Its task shows only in its labels."""

    def for_batch(self, model: Any, batch: Any) -> Task:
        labels = split(model, batch)[2]
        has_classes = isinstance(labels, Tensor) and not labels.is_floating_point()
        return (Classification() if has_classes else Regression()).for_model(model)


class Reranking(Regression):
    """One score for a query and a passage. Label 1 says that it is relevant, as a score above 0."""

    name = "reranking"
    data = kinds.QUERIES
    divergence_name = "half the squared error of a score"
    auto_class = "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING"
    hub_tag = "text-ranking"
    ranks = True

    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        is_class = isinstance(labels, Tensor) and not labels.is_floating_point()
        return _unpadded(values.reshape(len(values), -1), None, labels if is_class else None)

    def compare(self, original: Tensor, changed: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        losses = torch.zeros(2, len(labels))
        return self.divergence(original, changed), *losses, changed[:, 0], original[:, 0]

    def figures(self, measured: Divergence) -> dict[str, float]:
        scores, original = measured.top, measured.original_top
        return {
            "score_error": float((scores - original).square().mean().sqrt()),
            "rank_agreement": rank_agreement(scores, original),
        } | accuracies((scores > 0).long(), (original > 0).long(), measured.label)


class Embedding(Regression):
    """The direction of a text's vector. Labels are any classes that neighbours should share."""

    name = "embedding"
    data = kinds.SENTENCES
    divergence_name = "1 − cosine"
    auto_class = "MODEL_MAPPING"
    hub_tag = "sentence-similarity"
    embeds = True

    def __init__(self, sentences: Sentences) -> None:
        self.sentences = sentences
        pooling = "+".join(sentences.poolings).removesuffix("_sqrt_len_tokens")  # one direction
        if pooling != "mean":
            self.name = f"embedding-{pooling}"

    @property
    def reported_name(self) -> str:
        return Embedding.name

    def select(self, values: Tensor, inputs: dict[str, Any], labels: Any) -> Predictions:
        vectors = self.sentences.embed(values, inputs)
        return _unpadded(nn.functional.normalize(vectors, dim=1), None, labels)

    def divergence(self, original: Tensor, changed: Tensor) -> Tensor:
        return 0.5 * (changed - original).square().sum(1)

    def compare(self, original: Tensor, changed: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return self.divergence(original, changed), *torch.zeros(2, len(labels)), changed, original

    def gradient(self, original: Tensor, changed: Tensor) -> Tensor:
        return changed - original

    def probe(self, values: Tensor, generator: torch.Generator) -> Tensor:
        return _signs(values, generator).float()

    def figures(self, measured: Divergence) -> dict[str, float]:
        near, original = nearest(measured.top), nearest(measured.original_top)
        kept = (near[:, :, None] == original[:, None]).any(2).float().mean()
        labels = measured.label
        return {"neighbours": float(kept)} | accuracies(
            labels[near[:, 0]], labels[original[:, 0]], labels
        )


TASKS: dict[str, Task] = {
    task.name: task
    for task in (
        CausalLanguageModel(),
        SequenceToSequence(),
        Classification(),
        Regression(),
        MaskedLanguageModel(),
        Reranking(),
        *(Embedding(Sentences((pooling,))) for pooling in ("mean", "cls", "max", "lasttoken")),
    )
}
# These names choose transformers' class, whose outputs then decide the task.
CLASSIFIERS = {
    "text-classification": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "image-classification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
    "token-classification": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
}


def predict(model: nn.Module, task: Task, batch: Any, call: Any = None) -> tuple[Predictions, Any]:
    """The predictions, and the output as it was returned. `call` stands in for the model."""
    args, kwargs, labels = split(model, batch)
    if task.needs_answers and labels is not None:
        kwargs = kwargs | {"labels": labels}  # the decoder's input is made from them
    output = (call or model)(*args, **{k: v for k, v in kwargs.items() if k != PROMPT_LENGTH})
    inputs = {"input_ids": args[0], **kwargs} if args else kwargs
    if (roles := roles_of(batch)) is not None:
        inputs = inputs | {kinds.ROLES: roles}
    predictions = task.select(values_of(output).float(), inputs, labels)
    if task.continues_text and shows_pictures(batch):
        # A picture is given to a model, and not predicted.
        text = predictions.labels != (IGNORED if (token := picture_token(model)) is None else token)
        values, targets, rows = predictions.values, predictions.labels, predictions.rows
        predictions = Predictions(values[text], targets[text], rows[text], predictions.positions)
    return predictions, output


def _unpadded(values: Tensor, mask: Tensor | None, labels: Any) -> Predictions:
    shape, device = values.shape[:-1], values.device
    if not isinstance(labels, Tensor) or labels.shape != shape:  # not a class for each prediction
        labels = torch.full(shape, IGNORED, device=device)
    if mask is None or mask.shape != shape:
        mask = torch.ones(shape, device=device)
    kept = mask.bool()
    return Predictions(values[kept], labels[kept].long(), kept.nonzero()[:, 0], shape.numel())


def _argmax(values: Tensor) -> Tensor:
    """On the CPU, numpy's is vectorized and torch's is not."""
    return torch.from_numpy(values.numpy().argmax(-1)) if values.is_cpu else values.argmax(-1)


def _count(labels: Any) -> int:
    return labels.numel() if isinstance(labels, Tensor) else 0


def _signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """±1 at random, as int8. Drawing a byte for every eight is several times quicker."""
    count = like.numel()
    drawn = torch.randint(256, (-(-count // 8),), generator=generator, dtype=torch.uint8)
    bits = torch.from_numpy(np.unpackbits(drawn.numpy(), count=count))
    return bits.view(torch.int8).mul_(2).sub_(1).view(like.shape).to(like.device)


def task_named(name: str) -> Task:
    if name in CLASSIFIERS:
        return Classification()
    if name not in TASKS:
        names = [*TASKS, *CLASSIFIERS]
        raise UserError(f"Unknown task {name!r}.{suggestion(name, names)} Use {', '.join(names)}.")
    return TASKS[name]


def task_of(model: Any, name: str = "auto", batch: Any = None) -> Task:
    """The task of that name, or the one that the model's class or a batch's labels show."""
    task = (_shown_by_class(model) if name == "auto" else task_named(name)).for_model(model)
    return task if batch is None else task.for_batch(model, batch)


def _shown_by_class(model: Any) -> Task:
    if hasattr(model, "can_generate") and model.can_generate():
        return SequenceToSequence() if model.config.is_encoder_decoder else CausalLanguageModel()
    if "MaskedLM" in type(model).__name__:
        return MaskedLanguageModel()
    if "Classification" in type(model).__name__:
        if getattr(getattr(model, "config", None), "num_labels", 2) > 1:
            return Classification()
        ranks = "Sequence" in type(model).__name__ and model.config.problem_type != "regression"
        return Reranking() if ranks else Regression()
    return Undecided()
