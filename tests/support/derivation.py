"""Finds a family's entry in pipeline/targets/vllm/families.py, by asking the servers."""

import dataclasses
import functools
import inspect
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import UserError
from pipeline.targets.vllm.checks import role
from pipeline.targets.vllm.families import FAMILIES, Demands
from pipeline.targets.vllm.options import VllmOptions
from pipeline.targets.vllm.target import Vllm
from support import decoders
from support.exports import open_model, rounded

# Units take these in turn, so that one is not mistaken for its neighbour.
_SCHEMES = [parse_scheme(name) for name in ("int4-g32-sym", "int8-g32-sym")]
# For training, for choosing a kernel, or for making inputs.
_INERT = re.compile(
    r"drop|_token_(id|index)$|init|use_cache|loss|output_router|jitter|pretraining_tp|^time_step"
    r"|use_(mamba|associative)|rescale_prenorm|chunk_size|tie_word|classifier|^summary_|noise"
    r"|output_hidden_states|return_dict|problem_type"
)
_MOST_FOR_SGLANG = 0.25  # of the language blocks' weights. More would cost vLLM's users too much


class NotLoadedError(Exception):
    pass


class Trials:
    """Exports of one model to one server, under the rules that are being tried."""

    def __init__(self, name, model, ask, folder, rules, options):
        with mock.patch.dict(FAMILIES, {name: rules}):
            self.target = Vllm(model, options)
        self.ask, self.folder = ask, folder
        self.rounded = functools.cache(functools.partial(rounded, model))
        self.units = self.target.units()
        self.roles = sorted({role(unit[0]) for unit in self.units if self._may_pack(unit)})

    def _may_pack(self, unit):
        return all(self.target.allows(layer, scheme) for layer in unit for scheme in _SCHEMES)

    def verdict(self, roles):
        """With these kinds of layer packed."""
        plan = {}
        for turn, unit in enumerate(self.units):
            packed = role(unit[0]) in roles and self._may_pack(unit)
            plan |= {x.name: _SCHEMES[turn % 2] if packed else x.original for x in unit}
        with TemporaryDirectory(dir=self.folder) as place:  # SGLang remembers a path's config
            export = Path(place) / "model"
            self.target.write(export, plan, lambda layer: self.rounded(layer, plan[layer.name]))
            return self.ask(export)

    def floats(self):
        """The kinds that fail when they alone are packed, and the verdict on all the others."""
        floats, verdict = self._floats()
        if "tower" in self.roles and "tower" not in floats:  # by default it is not packed
            usual = self.verdict(set(self.roles) - {"tower", *floats})
            if "error" in usual:
                raise NotLoadedError(usual["error"])
        return floats, verdict

    def _floats(self):
        if "error" not in (verdict := self.verdict(self.roles)):
            return [], verdict
        if "error" in (verdict := self.verdict([])):
            raise NotLoadedError(verdict["error"])
        floats = self._failing(self.roles)
        others = [own for own in self.roles if own not in floats]
        verdict = self.verdict(others)
        if "error" in verdict or set(others) <= {"head", "tower"} or any(map(_is_routed, floats)):
            raise NotLoadedError(verdict.get("error") or self.verdict(floats[-1:])["error"])
        return floats, verdict

    def _failing(self, roles):
        if len(roles) == 1:
            return roles
        halves = roles[: len(roles) // 2], roles[len(roles) // 2 :]
        return [x for own in halves if "error" in self.verdict(own) for x in self._failing(own)]


def _is_routed(kind):
    return "experts" in kind  # a shared one may stand for the routed ones that it goes with


def _unread_keys(model, known):
    text = model.config.get_text_config()
    source = inspect.getsource(inspect.getmodule(type(model.module.get_decoder())))
    known = {*known, *(key for alias, key in text.attribute_map.items() if alias in known)}
    return [
        field.name
        for field in dataclasses.fields(text)
        if field.name not in known
        and not _INERT.search(field.name)
        and re.search(rf"config(\.|, \"){field.name}\b", source)
        and isinstance(field.default, bool | float | str | None)  # sizes show in the tensors
        and getattr(text, field.name) == field.default
    ]


def derive(name, folder, vllm, sglang):
    """The entry, or None, and the errors that were met."""
    loaded, floats, errors, recent = {}, [], {}, VllmOptions(version="0.35")
    for tied in (False, True):
        try:
            model = open_model(decoders.save(folder / f"source-{tied}", name, tied))
        except Exception as error:  # transformers raises any kind, as when a tower needs timm
            errors[f"building, tied={tied}"] = f"{type(error).__name__}: {error}"
            continue
        if any(x.expert is not None and x.modules[1:] for x in model.layers):
            return None, {"writing": "the format has no place for tied experts"}
        try:
            rules = Demands(" ".join(floats))
            more, verdict = Trials(name, model, vllm, folder, rules, recent).floats()
            loaded[model.head.lookup], floats, keys = model, floats + more, verdict["keys"]
        except (NotLoadedError, UserError) as error:
            errors[f"vllm, tied={tied}"] = str(error)
    if not loaded:
        return None, errors
    model = next(iter(loaded.values()))
    tied = None if len(loaded) == 2 else model.head.lookup
    family = Demands(" ".join(sorted(floats)), " ".join(_unread_keys(model, keys)), tied)

    return _with_sglang(name, family, loaded, sglang, folder, errors), errors


def _with_sglang(name, family, models, sglang, folder, errors):
    loaded, floats = [], []
    for tied, model in models.items():
        # These rules hold whether it fuses shared experts or not.
        rules = family._replace(sglang=" ".join(floats), fuses_shared=True)
        try:
            more, verdict = Trials(name, model, sglang, folder, rules, VllmOptions()).floats()
            if _share(model, more) > _MOST_FOR_SGLANG:
                raise NotLoadedError(f"it loads only with {more} in floating point")
            loaded, floats, fuses = [*loaded, tied], floats + more, verdict["fuses_shared"]
        except NotLoadedError as error:
            errors[f"sglang, tied={tied}"] = str(error)
    if not loaded:
        return family
    only = None if len(loaded) == len(models) else loaded[0]
    return family._replace(sglang=" ".join(floats), fuses_shared=fuses, sglang_tied=only)


def _share(model, roles):
    inner = [x for x in model.layers if x.block is not None and not x.vision]
    sizes = [(role(layer), layer.rows * layer.cols) for layer in inner]
    return sum(size for own, size in sizes if own in roles) / sum(size for _, size in sizes)
