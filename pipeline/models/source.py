"""The source model: an empty skeleton, its layers, and weights read from disk on demand."""

import copy
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate import init_empty_weights
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from pipeline.algorithms import devices
from pipeline.errors import UserError, gist
from pipeline.files import read_json
from pipeline.formats.schemes import FLOAT_SCHEMES, FloatScheme
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.layers import Layer
from pipeline.models.network import Network, find_blocks
from pipeline.models.pretrained import load_tokenizer
from pipeline.models.products import Precision
from pipeline.models.subject import Inputs, Subject, Tensors, Weights
from pipeline.tensorfiles import load_tensor

_STORED_AS = {scheme.name: scheme for scheme in FLOAT_SCHEMES.values()}


class NotBlockwise(UserError):
    """A sound model that cannot be run a block at a time, and so must be held whole."""


class Source(Subject):
    checkpoint: Checkpoint
    task = "causal-lm"

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self._factors: Mapping[str, Tensor] = {}
        self.model = _skeleton(checkpoint)
        self.config = self.model.config
        self._prefix, blocks = find_blocks(self.model)
        self.depth = len(blocks)
        self._refuse_fused_experts()
        self.layers = tuple(self._find_layers())
        matrices = {f"{module}.weight" for layer in self.layers for module in layer.modules}
        self.untouched = {
            name: self._scheme(name)
            for name, _ in self.model.named_parameters()
            if name not in matrices
        }
        self.parameters = sum(parameter.numel() for parameter in self.model.parameters())
        self._refuse_odd_blocks()

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.checkpoint)

    @property
    def embedding(self) -> Layer:
        return next(layer for layer in self.layers if layer.lookup)

    @property
    def head(self) -> Layer:
        return next(layer for layer in self.layers if layer.head)

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, key-value heads and the width of one head."""
        queries = self.config.num_attention_heads
        shared = getattr(self.config, "num_key_value_heads", None) or queries
        width = getattr(self.config, "head_dim", None) or self.config.hidden_size // queries
        return queries, shared, width

    @property
    def cache_values(self) -> int:
        """How many numbers the attention cache holds for one token."""
        _, shared, width = self.heads
        return 2 * self.depth * shared * width

    @property
    def stop_tokens(self) -> list[int]:
        """The ids that end a generation."""
        path = self.checkpoint.folder / "generation_config.json"
        ids = read_json(path).get("eos_token_id") if path.exists() else self.config.eos_token_id
        return [ids] if isinstance(ids, int) else list(ids or ())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.model.get_parameter(name).shape)

    def tensor(self, name: str) -> Tensor:
        key = self._key(name)
        stored = load_tensor(self.checkpoint.tensors[key].file, key)
        return (stored * self._factors[name]).to(stored.dtype) if name in self._factors else stored

    def rescaled(self, factors: Mapping[str, Tensor]) -> "Source":
        """The source with some of its parameters multiplied by these factors."""
        changed = copy.copy(self)
        changed._factors = factors
        return changed

    def network(
        self,
        weights: Weights | None = None,
        precision: Precision = "fp32",
        tensors: Tensors | None = None,
        inputs: Inputs | None = None,
    ) -> Network:
        def fetch(block: int | None) -> dict[str, Tensor]:
            names = [name for name in self.untouched if self.block_of(name) == block]
            parameters = {name: (tensors or self.tensor)(name).float() for name in names}
            for layer in self.layers_in(block):
                weight = (weights or self.weight)(layer)
                for module in layer.modules:
                    parameters[f"{module}.weight"] = weight.T if layer.transposed else weight
            return parameters

        return Network(self.model, fetch, precision, inputs)

    def block_of(self, name: str) -> int | None:
        if not name.startswith(self._prefix + "."):
            return None
        return int(name.removeprefix(self._prefix + ".").split(".")[0])

    def _key(self, name: str) -> str:
        """The checkpoint's name for a parameter. Old ones leave the base model's prefix off."""
        wanted = self.model.get_parameter(name)
        keys = [name, name.removeprefix(self.model.base_model_prefix + ".")]
        if wanted is self.model.get_output_embeddings().weight:
            keys.append("lm_head.weight")  # a tied table may be stored under either name
        for key in keys:
            if stored := self.checkpoint.tensors.get(key):
                if stored.shape != tuple(wanted.shape):
                    raise UserError(
                        f"{key} has shape {stored.shape}, but config.json asks for "
                        f"{tuple(wanted.shape)}. Use the config that belongs to these weights."
                    )
                return key
        raise UserError(
            f"The weights of {self.checkpoint.name} lack {name}. Use a complete checkpoint of a "
            "decoder-only language model."
        )

    def _scheme(self, name: str) -> FloatScheme:
        dtype = self.checkpoint.tensors[self._key(name)].dtype
        if dtype not in _STORED_AS:
            raise UserError(f"{name} is stored as {dtype}. Start from bf16, fp16 or fp32 weights.")
        return _STORED_AS[dtype]

    def _find_layers(self) -> Iterator[Layer]:
        modules = dict(self.model.named_modules())
        embedding, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        head_name = next(name for name, module in modules.items() if module is head)
        tied = head.weight is embedding.weight
        for name, module in modules.items():
            block = self.block_of(name)
            in_block = block is not None and isinstance(module, nn.Linear | Conv1D)
            if not (in_block or module is embedding or (module is head and not tied)):
                continue
            transposed = isinstance(module, Conv1D)
            rows, cols = module.weight.shape[:: -1 if transposed else 1]
            yield Layer(
                name=name,
                kind=name.removeprefix(f"{self._prefix}.{block}."),
                block=block,
                rows=rows,
                cols=cols,
                original=self._scheme(f"{name}.weight"),
                transposed=transposed,
                lookup=module is embedding,
                head=head_name if module.weight is head.weight else None,
            )

    def _refuse_fused_experts(self) -> None:
        for name, parameter in self.model.named_parameters():
            if sum(side > 1 for side in parameter.shape) > 2:
                raise NotBlockwise(
                    f"{name} is one tensor of shape {tuple(parameter.shape)}, as fused experts "
                    "are, and this target cannot store it quantized. Use target=native."
                )

    def _refuse_odd_blocks(self) -> None:
        """Try the first block on zeros, so that a model which cannot be split fails at once."""

        def zeros(name: str) -> Tensor:
            """numpy's take no memory until they are written."""
            return torch.from_numpy(np.zeros(self.shape(name), np.float32))

        network = self.network(lambda layer: layer.matrix(zeros(layer.parameter)), tensors=zeros)
        network.device = devices.CPU
        try:
            states = network.enter(torch.zeros(1, 2, dtype=torch.long))
            network.advance(0, states)
            network.head_inputs(states[0])
        except Exception as error:
            raise NotBlockwise(
                f"{type(self.model).__name__} cannot be run a block at a time ({gist(error)}). "
                "Use target=native, or a model such as Llama, Mistral, Qwen or GPT-2."
            ) from None


def _skeleton(checkpoint: Checkpoint) -> Any:
    """The model with its buffers but no weights. A model's own code is never run."""
    try:
        config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        with init_empty_weights(include_buffers=False), torch.random.fork_rng(devices=[]):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )
    except Exception as error:  # config validation raises types of its own
        raise UserError(
            f"{checkpoint.name} is not a causal language model that transformers builds without "
            f"remote code ({gist(error)}). Use a model such as Llama, Mistral, Qwen or GPT-2."
        ) from None
    if getattr(config, "quantization_config", None):
        raise UserError(f"{checkpoint.name} is already quantized. Start from the original model.")
    if config.is_encoder_decoder or not getattr(config, "is_decoder", True):
        raise UserError(f"{checkpoint.name} has an encoder. Use a decoder-only language model.")
    if getattr(config, "tie_word_embeddings", False) and not _two_tables(checkpoint, model):
        model.get_output_embeddings().weight = model.get_input_embeddings().weight
    return model.eval().requires_grad_(False)


def _two_tables(checkpoint: Checkpoint, model: Any) -> bool:
    """Whether head and embedding are both stored and differ: transformers then unties them."""
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    keys = [f"{name}.weight" for name, module in model.named_modules() if module in ends]
    if not all(key in checkpoint.tensors for key in keys):
        return False
    return not torch.equal(*(load_tensor(checkpoint.tensors[key].file, key) for key in keys))
