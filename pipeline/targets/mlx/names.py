"""Where an MLX folder holds a model's tensors.

mlx-lm renames the original checkpoint's tensors as it loads them, so an export keeps those names.
It departs from them only where mlx-lm would move a weight and leave its scales behind, as it does
when it stacks experts.
"""

from collections.abc import Iterable
from typing import Any

from pipeline.models.layers import Layer
from pipeline.targets.names import Names

# The module that holds a block's stacked experts, where it is not `switch_mlp`.
_EXPERTS = {"gemma4_text": "experts.switch_glu"}
_EXPERTS |= dict.fromkeys(("afmoe", "dots1", "gpt_oss"), "experts")
# Parts of stored names, and mlx-lm's for them.
_RENAMED = {
    "kimi_k25": {"model.blocks.": "model.layers.", "model.vision_": "vision_", "model.mm_": "mm_"},
    "lfm2_moe": {".w1.": ".gate_proj.", ".w2.": ".down_proj.", ".w3.": ".up_proj."},
    "muse_glimmer": {"model.vision_": "vision_"},
    "nemotron_h": {
        "switch_mlp.up_proj": "switch_mlp.fc1",
        "switch_mlp.down_proj": "switch_mlp.fc2",
    },
}
# mlx-lm takes a Qwen3-Next whose experts are stacked for one that it has converted. There, these
# norms hold their gain and not the gain less one, and a convolution's channels come last.
_CONVERTED = "qwen3_next"
_GAINS = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")
_ALTERNATING = ("gpt_oss",)  # in these a gate's rows alternate with the up projection's
_ARRAYS = {"codes": "weight", "scale": "scales", "offset": "biases"}  # MLX's names for a scheme's

Place = tuple[str, slice]  # a stored name, and the outputs of the model's tensor that lie there


def array_key(module: str, array: str) -> str:
    """The stored name of one of a layer's arrays. A tower's bare matrix has no module."""
    return module if module.endswith("proj_weight") else f"{module}.{_ARRAYS[array]}"


class MlxNames:
    def __init__(self, module: Any, keys: Iterable[str]) -> None:
        """`keys` name the tensors of the original checkpoint, or those of an export."""
        # transformers' rules know experts by that word.
        self._names = Names(module, (key.replace(".switch_mlp.", ".experts.0.") for key in keys))
        self._family = module.config.get_text_config().model_type
        # Granite 4 without experts: mlx-lm would split its fused MLP.
        self._splits_mlp = (
            self._family == "granitemoehybrid" and not module.config.num_local_experts
        )
        self._renamed = _RENAMED.get(module.config.model_type, {})

    def modules(self, layer: Layer) -> list[Place]:
        if layer.expert is not None:
            return self._projections(layer.parameter, layer.rows)
        module = self._key(layer.parameter).removesuffix(".weight")
        block, is_shared, own_name = module.partition(".shared_mlp.")
        if not (is_shared and self._splits_mlp):
            return [(module, slice(None))]
        if own_name == "output_linear":
            return [(f"{block}.mlp.down_proj", slice(None))]
        return self._halves(f"{block}.mlp", layer.rows)

    def tensors(self, name: str, shape: tuple[int, ...]) -> list[Place]:
        """Of one that is no layer. Experts' biases are split as their rows are."""
        if ".experts." in name and name.endswith("_proj_bias"):
            places = self._projections(name.removesuffix("_bias"), shape[-1])
            return [(f"{module}.bias", outputs) for module, outputs in places]
        return [(self._key(name), slice(None))]

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        """As a tensor that is no layer is stored. Its values keep their order."""
        if self._family == _CONVERTED and name.endswith("conv1d.weight"):
            return (shape[0], shape[2], 1)  # from [channels, 1, taps]
        return shape

    def is_stored_plus_one(self, name: str) -> bool:
        return self._family == _CONVERTED and name.endswith(_GAINS)

    def _key(self, name: str) -> str:
        if self._family == "gpt2":  # under its own names, mlx-lm would transpose the codes
            return f"model.{name.removeprefix('transformer.')}"
        return self._in_mlx(self._names.tensor(name))

    def _in_mlx(self, key: str) -> str:
        for part, own in self._renamed.items():
            key = key.replace(part, own)
        return key

    def _projections(self, parameter: str, rows: int) -> list[Place]:
        experts, _, own_name = parameter.rpartition(".")
        owner = self._names.tensor(experts).removesuffix("experts")
        stack = self._in_mlx(owner) + _EXPERTS.get(self._family, "switch_mlp")
        if own_name != "gate_up_proj":
            return [(self._in_mlx(f"{stack}.{own_name}"), slice(None))]
        return self._halves(stack, rows)

    def _halves(self, mlp: str, rows: int) -> list[Place]:
        gate, up = slice(0, rows // 2), slice(rows // 2, None)
        if self._family in _ALTERNATING:
            gate, up = slice(0, None, 2), slice(1, None, 2)
        return [(f"{mlp}.gate_proj", gate), (f"{mlp}.up_proj", up)]
