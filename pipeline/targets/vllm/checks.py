"""Finds the rules of a model's family, and holds the model to them before any work."""

from typing import Any

from pipeline.models.layers import Layer
from pipeline.models.model import Model
from pipeline.support.errors import UserError
from pipeline.targets.vllm.families import FAMILIES, Demands

_REMEDY = "Try target=transformers or llamacpp, or use target=native, which takes any model."


def family_name(config: Any) -> str:
    """Its model type, and what is unusual in it, as in `llava+pixtral`."""
    if getattr(type(config), "num_local_experts", 0) and not config.num_local_experts:
        return f"{config.model_type}+dense"
    tower = getattr(getattr(config, "vision_config", None), "model_type", None)
    if tower and tower != getattr(type(config)().vision_config, "model_type", tower):
        return f"{config.model_type}+{tower}"
    return config.model_type


def role(layer: Layer) -> str:
    """The word for it in `Demands.floats`."""
    if layer.head:
        return "head"
    return "tower" if layer.vision else layer.kind.rpartition("layers.*.")[2]


def family_of(model: Model) -> Demands:
    """A wrapper such as LLaVA may hold any language model, whose own rules then count too."""
    config, text = model.config, model.config.get_text_config()
    family = _checked(family_name(config), text, model)
    if text is config or type(text) is type(type(config)().get_text_config()):
        return family
    inner = _checked(text.model_type, text, model)
    both = None if None in (family.sglang, inner.sglang) else f"{family.sglang} {inner.sglang}"
    return inner._replace(floats=f"{family.floats} {inner.floats}", sglang=both)


def _checked(name: str, text: Any, model: Model) -> Demands:
    if name not in FAMILIES:
        raise UserError(
            f"vLLM 0.35 is not known to load a quantized {name} model: docs/targets.md lists the "
            f"families that it does. {_REMEDY}"
        )
    family = FAMILIES[name]
    if family.tied not in (None, model.head.lookup):
        clash = "no place for this model's own lm_head" if family.tied else "no tied embeddings"
        raise UserError(f"vLLM's {name} model has {clash}. {_REMEDY}")
    for key in family.fixed.split():
        given, usual = getattr(text, key, None), getattr(type(text), key, None)
        if (given or None) != (usual or None):
            raise UserError(
                f"This model has {key}={given}. vLLM's {name} model does not read that key, and "
                f"is checked only with {usual}. {_REMEDY}"
            )
    return family
