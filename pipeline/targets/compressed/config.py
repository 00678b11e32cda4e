"""The `quantization_config` of an export, in names that transformers and vLLM both match."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.formats.fp8 import Fp8Scheme
from pipeline.formats.inputs import InputFormat
from pipeline.formats.schemes import Scheme
from pipeline.models.layers import Layer
from pipeline.targets.base import Schemes
from pipeline.targets.compressed.groups import config_group, input_arguments
from pipeline.targets.compressed.heads import SCHEME, DraftHead
from pipeline.targets.names import Names

_IN_NO_HEAD = r"(?!mtp\.)(.*\.)?"  # any prefix but that of a head, whose blocks count from 0 too


def quantization_config(
    layers: Sequence[Layer],
    schemes: Schemes,
    names: Names,
    head: DraftHead,
    fp8_cache: bool,
    other_names: Callable[[Sequence[Layer]], list[str]],
) -> dict[str, Any]:
    """`other_names` gives further targets for some layers, where a server has its own names."""
    groups: dict[tuple[Scheme, bool], list[Layer]] = {}
    experts: dict[Scheme, list[str]] = {}
    floats: list[Layer] = []
    has_tower = any(layer.vision for layer in layers)

    def targets(own: Sequence[Layer]) -> list[str]:
        return [*(x for layer in own for x in _targets(layer, names, has_tower)), *other_names(own)]

    for layer in layers:
        if layer.expert:  # the first of a block's experts stands for them all
            continue
        scheme = schemes[layer.name]
        if scheme.is_float:
            floats.append(layer)
        elif layer.expert is None:
            groups.setdefault((scheme, layer.lookup), []).append(layer)
        else:
            experts.setdefault(scheme, []).extend(_targets(layer, names, has_tower))
    stacked = [x for x in layers if x.expert == 0 and names.stacked_from(x.parameter)]
    if stacked and not experts:
        # transformers drops experts that are not packed, unless their group says FP8. `ignore`
        # overrules that group.
        experts[Fp8Scheme("channel")] = [_targets(x, names, has_tower)[0] for x in stacked]
    # transformers decodes every expert by the first group that has a pattern for experts.
    listed = [config_group(s, False, list(dict.fromkeys(own))) for s, own in experts.items()]
    listed += [config_group(s, lookup, targets(own)) for (s, lookup), own in groups.items()]
    if head.packed:
        patterns = [rf"re:{re.escape(name)}\.(experts\b|.*_proj$)" for name in head.packed]
        listed.append(config_group(SCHEME, False, patterns))
    formats = {group["format"] for group in listed} or {"dense"}
    config: dict[str, Any] = {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "ignore": list(dict.fromkeys([*targets(floats), *map(_carried_module, head.copied)])),
        "config_groups": {f"group_{number}": group for number, group in enumerate(listed)},
    }
    if fp8_cache:
        config["kv_cache_scheme"] = input_arguments(InputFormat("fp8", static=True))
    return config


def _targets(layer: Layer, names: Names, has_tower: bool) -> list[str]:
    """transformers matches the model's names, and vLLM names of its own, near the stored ones.

    A pattern takes both, since transformers warns of any target that matches no module.
    """
    if layer.expert is not None:
        experts = layer.parameter.rpartition(".")[0]
        either = dict.fromkeys(map(_from_stack, (names.tensor(experts), experts)))
        return ["re:" + "|".join(rf"{_IN_NO_HEAD}{re.escape(name)}\b" for name in either)]
    targets = []
    for module in layer.modules:
        targets.append(module)
        if module == layer.head and has_tower:  # vLLM nests the head in its language model
            targets.append(rf"re:(.*\.)?{re.escape(module)}$")
        elif len(known := dict.fromkeys([names.module(module), module])) > 1:
            targets.append("re:" + "|".join(f"{re.escape(name)}$" for name in known))
    return targets


def _from_stack(name: str) -> str:
    """`layers.3.mlp.experts`, without the prefix that each runtime spells in its own way."""
    match = re.search(r"\w+\.\d+\..*", name)
    return match[0] if match else name


def _carried_module(key: str) -> str:
    """One pattern stands for a block's experts, however they are stored."""
    owner, found, _ = key.partition(".experts.")
    return rf"re:{re.escape(owner)}\.experts\b" if found else key.rpartition(".")[0]
