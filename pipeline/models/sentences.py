"""From texts to tokens, and from the tokens' states to a vector, as sentence-transformers does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.support.errors import UserError

POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPT_LENGTH = "prompt_length"  # in a batch: for each row, the tokens that pooling leaves out


class Dense(nn.Module):
    """Its tensors have the names that sentence-transformers saves."""

    def __init__(
        self, inputs: int, outputs: int, bias: bool, activation: nn.Module, residual: bool
    ) -> None:
        super().__init__()
        self.linear, self.activation_function = nn.Linear(inputs, outputs, bias), activation
        self.residual: nn.Module | None = None
        if residual:
            self.residual = (
                nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, False)
            )

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation_function(self.linear(x))
        return y if self.residual is None else y + self.residual(x)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x)


class Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.normalize(x, dim=-1)


@dataclass(frozen=True)
class Sentences:
    """All that an embedding model does besides its encoder."""

    poolings: tuple[str, ...] = ("mean",)  # their vectors are joined end to end
    modules: tuple[nn.Module, ...] = ()  # that follow the pooling, in order
    dimensions: int | None = None  # how many of the vector's first numbers are kept
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name
    default_prompt: str = ""  # its name
    pools_prompt: bool = True
    max_tokens: int | None = None
    lower_case: bool = False

    def embed(self, states: Tensor, inputs: Mapping[str, Any]) -> Tensor:
        """From [texts, tokens, width] to [texts, dimensions]."""
        mask = inputs.get("attention_mask")
        real = torch.ones_like(states[..., 0], dtype=torch.bool) if mask is None else mask.bool()
        places = real.cumsum(1)  # from 1, whichever side is padded
        skipped = 0 if self.pools_prompt else inputs.get(PROMPT_LENGTH, 0)
        pooled = real & (places > torch.as_tensor(skipped, device=real.device).view(-1, 1))
        vectors = torch.cat([_pool(mode, states, pooled, places) for mode in self.poolings], 1)
        for module in self.modules:
            tensors = {name: x.to(states.device) for name, x in module.state_dict().items()}
            vectors = torch.func.functional_call(module, tensors, vectors).float()
        return vectors[:, : self.dimensions]


def _pool(mode: str, states: Tensor, pooled: Tensor, places: Tensor) -> Tensor:
    """`pooled` marks the tokens that count. It and `places` are [texts, tokens]."""
    rows = torch.arange(len(states), device=states.device)
    if mode == "cls":
        return states[rows, pooled.int().argmax(1)]
    if mode == "lasttoken":
        return states[rows, pooled.cumsum(1).argmax(1)] * pooled.any(1, keepdim=True)
    if mode == "max":
        return states.masked_fill(~pooled[..., None], -torch.inf).amax(1)
    weights = (pooled * places if mode == "weightedmean" else pooled).float()[..., None]
    total = weights.sum(1).clamp(min=1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class SentenceTokenizer:
    """A transformers tokenizer that follows a model's `Sentences`. It changes the one it gets."""

    def __init__(self, tokenizer: Any, sentences: Sentences, positions: int | None) -> None:
        """`positions` is the encoder's `max_position_embeddings`."""
        from tokenizers import normalizers

        self._tokenizer, self._sentences = tokenizer, sentences
        if sentences.max_tokens:
            tokenizer.model_max_length = sentences.max_tokens
        elif positions and positions > 0:
            tokenizer.model_max_length = min(tokenizer.model_max_length, positions)
        if sentences.lower_case and tokenizer.is_fast:  # so that special tokens keep their case
            backend = tokenizer.backend_tokenizer
            steps = [] if backend.normalizer is None else [backend.normalizer]
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
        elif sentences.lower_case:
            getattr(tokenizer, "basic_tokenizer", tokenizer).do_lower_case = True

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_tokenizer"), name)

    def __len__(self) -> int:
        return len(self._tokenizer)

    def __call__(self, text: str, pair: str | None = None, **options: Any) -> Any:
        """One text of the data, which starts with its prompt."""
        if "max_length" in options:
            options["max_length"] = min(options["max_length"], self.model_max_length)
        encoded = self._tokenizer(text, pair, **options)
        if not self._sentences.pools_prompt:
            prompts = filter(text.startswith, map(str.lstrip, self._sentences.prompts.values()))
            length = self._prompt_length(max(prompts, key=len, default=""))
            if length >= len(encoded["input_ids"]) == options.get("max_length"):
                raise UserError(
                    "A prompt fills all of a row's tokens, and the model pools only "
                    "what follows its prompt. Raise data.length."
                )
            encoded[PROMPT_LENGTH] = length
        return encoded

    def batch(self, texts: Sequence[str], prompt: str) -> dict[str, Any]:
        """What the encoder takes for these texts, and the length of the prompt."""
        prompted = [prompt + text for text in texts]
        encoded = self._tokenizer(prompted, padding=True, truncation=True, return_tensors="pt")
        return dict(encoded) | {PROMPT_LENGTH: self._prompt_length(prompt)}

    def _prompt_length(self, prompt: str) -> int:
        """With the special tokens before it, and without the one that ends a text."""
        ids = self._tokenizer(prompt, truncation=True).input_ids if prompt else []
        return len(ids) - 1 if ids and ids[-1] in self.all_special_ids else len(ids)
