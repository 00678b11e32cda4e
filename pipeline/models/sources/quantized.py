"""Quantized checkpoints that are some models' only originals or adapters' bases, as floats."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.models.checkpoint import Checkpoint, StoredTensor
from pipeline.models.folders import MODELOPT_CONFIG
from pipeline.models.sources.bitsandbytes import decoded_bitsandbytes
from pipeline.support.errors import UserError, parsing
from pipeline.support.files import read_json
from pipeline.support.notes import caveat
from pipeline.support.tensorfiles import TYPE_NAMES

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_FP8 = ("F8_E4M3", "F8_E5M2")
_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8")
_TYPE_OF_METHOD = {"mxfp4": "MXFP4", "bitsandbytes": "bitsandbytes' integers"}  # else FP8
# What rounds activations and the attention cache. The zero points of symmetric grids are zeros.
_NOT_FOR_WEIGHTS = re.compile(
    r"[._](input|activation)_scale(_ub)?$|\.(output|q|k|v|kv|prob)_scale$|\.qscale_act$|_zero_point$"
    r"|_proj\.[kv]_bias$"
)


def dequantized(checkpoint: Checkpoint, config: Any) -> Checkpoint:
    """The weights come out in the config's float type, as they do in transformers."""
    with parsing(f"The config of {checkpoint.name}", "Mend its quantization_config."):
        settings = _settings(checkpoint, config)
        if not settings:
            return checkpoint
        _refuse_other_methods(checkpoint, settings)
    method = settings["quant_method"]
    dtype = config.dtype if config.dtype in (torch.float16, torch.float32) else torch.bfloat16
    if method == "bitsandbytes":
        checkpoint = decoded_bitsandbytes(checkpoint, dtype)
    else:
        checkpoint = _decoded_floats(checkpoint, settings, dtype)
    note = caveat(
        f"The source is already rounded to {_TYPE_OF_METHOD.get(method, 'FP8')}. Its decoded "
        "weights count as the original, so the figures leave out what that rounding lost."
    )
    return replace(checkpoint, notes=(*checkpoint.notes, note), mxfp4=method == "mxfp4")


def _settings(checkpoint: Checkpoint, config: Any) -> Mapping[str, Any] | None:
    """ModelOpt writes a file of its own, and its older releases name no method in the config."""
    sections = (config, config.get_text_config(decoder=True))
    given = (getattr(section, "quantization_config", None) for section in sections)
    settings: dict[str, Any] = next(filter(None, given), {})
    if "quant_method" in settings:
        return settings
    if (path := checkpoint.folder / MODELOPT_CONFIG).is_file():
        settings = read_json(path)["quantization"]
    return settings | {"quant_method": "modelopt"} if "quant_algo" in settings else settings


def _decoded_floats(
    checkpoint: Checkpoint, settings: Mapping[str, Any], dtype: torch.dtype
) -> Checkpoint:
    method, block = settings["quant_method"], settings.get("weight_block_size") or _block(settings)
    parts = _parts(checkpoint, method)
    consumed = {key for pair in parts.values() for key in pair}
    tensors = {
        key: stored
        for key, stored in checkpoint.tensors.items()
        if key not in consumed and not _NOT_FOR_WEIGHTS.search(key)
    }
    for key, (codes, _) in parts.items():
        stored = checkpoint.tensors[codes]
        tensors[key] = StoredTensor(stored.file, _decoded_shape(stored), TYPE_NAMES[dtype])

    def load(keys: Sequence[str]) -> dict[str, Tensor]:
        stored = checkpoint.load([part for key in keys for part in parts.get(key, (key,))])
        for key in parts.keys() & keys:
            codes, scales = (stored.pop(part) for part in parts[key])
            with parsing(f"{key} of {checkpoint.name}", "Download or copy the model again."):
                if method == "mxfp4":  # [experts, rows, blocks, 16 bytes] to [experts, cols, rows]
                    stored[key] = decode(codes.flatten(2), scales, None, dtype).mT.contiguous()
                elif method == "fbgemm_fp8" and codes.dim() == 3:  # [experts, cols, rows]
                    stored[key] = decode(codes, scales.reshape(len(codes), 1, -1), None, dtype)
                elif method == "modelopt":
                    stored[key] = decode(codes, _modelopt_grid(scales, codes), block, dtype)
                else:
                    stored[key] = decode(codes, scales, block, dtype)
        return stored

    return replace(checkpoint, tensors=tensors, reader=load)


def decode(
    codes: Tensor, scales: Tensor, block: Sequence[int] | None, dtype: torch.dtype
) -> Tensor:
    """Codes [..., rows, cols] times a scale for each tensor, row or block.

    Integer codes are pairs of FP4 values, the first in the low bits, and integer scales are
    exponents with a bias of 127. `block` matters where the last blocks are cut short.
    """
    scales = scales.float() if scales.is_floating_point() else (scales.float() - 127).exp2()
    scales = scales.reshape(*scales.shape, *[1] * (codes.dim() - scales.dim()))
    scales = scales.expand(*codes.shape[:-2], -1, -1)
    rows, cols = codes.shape[-2], codes.shape[-1] * (1 if codes.is_floating_point() else 2)
    grid = scales.shape[-2:]
    if not block or grid != (math.ceil(rows / block[0]), math.ceil(cols / block[1])):
        if rows % grid[0] or cols % grid[1]:
            raise ValueError(f"{tuple(grid)} scales do not tile {(rows, cols)} weights")
        block = (rows // grid[0], cols // grid[1])

    weights = torch.empty(*codes.shape[:-2], rows, cols, dtype=dtype)
    stacks = (t.reshape(-1, *t.shape[-2:]) for t in (weights, codes, scales))
    for matrix, its_codes, its_scales in zip(*stacks, strict=True):  # an expert at a time
        values = its_codes.float() if codes.is_floating_point() else _unpack_fp4(its_codes)
        spread = its_scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
        matrix.copy_(values.mul_(spread[:rows, :cols]))
    return weights


def _modelopt_grid(scales: Tensor, codes: Tensor) -> Tensor:
    """Its scales of blocks are [rows, 1, cols, 1], and its experts' may be one for each column."""
    if scales.dim() == 4:
        return scales[:, 0, :, 0]
    return scales[:, None] if codes.dim() == 3 and scales.shape[1:] == codes.shape[2:] else scales


def _unpack_fp4(codes: Tensor) -> Tensor:
    levels, pairs = torch.tensor(_E2M1), codes.view(torch.uint8)
    nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return torch.cat([levels, -levels])[nibbles.int()]


def _decoded_shape(codes: StoredTensor) -> tuple[int, ...]:
    if codes.dtype == "U8":
        experts, rows, blocks, block_bytes = codes.shape
        return experts, 2 * blocks * block_bytes, rows
    return (*codes.shape[:-1], 2 * codes.shape[-1]) if codes.dtype == "I8" else codes.shape


def _parts(checkpoint: Checkpoint, method: str) -> dict[str, tuple[str, str]]:
    """For each rounded weight, the keys of its codes and of its scales."""
    parts = {}
    for key, stored in checkpoint.tensors.items():
        name, module = key, key.removesuffix(".weight")
        if _NOT_FOR_WEIGHTS.search(key):
            continue
        if method == "mxfp4" and key.endswith("_blocks") and len(stored.shape) == 4:
            name = key.removesuffix("_blocks")
            candidates = [f"{name}_scales"]
        elif stored.dtype in (*_FP8, "I8"):  # some FP8 checkpoints have their experts in FP4
            candidates = [f"{key}_scale_inv", f"{key}_scale", f"{key}_weight_scale"]
            candidates += [f"{module}.scale", f"{module}.qscale_weight"]
        else:
            continue
        scales = next((scale for scale in candidates if scale in checkpoint.tensors), None)
        if scales is None:
            raise UserError(f"{checkpoint.name} lacks {candidates[0]}. Download or copy it again.")
        if len(checkpoint.tensors[scales].shape) > 4:  # ModelOpt's blocks in fused experts
            raise UserError(
                f"{checkpoint.name} has {scales} in a layout that cannot be decoded. Start from "
                "the original model."
            )
        parts[name] = (key, scales)
    used = {scales for _, scales in parts.values()}
    for key in checkpoint.tensors.keys() - used:
        if key.endswith(("_scale_inv", ".weight_scale", "_scales", "_g_idx")):
            raise UserError(
                f"{checkpoint.name} has {key}, which belongs to no FP8 or MXFP4 weight. Start from "
                "the original model."
            )
    return parts


def _weight_formats(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """In compressed-tensors' terms."""
    groups = (settings.get("config_groups") or {}).values()
    return [group["weights"] for group in groups if group.get("weights")]


def _block(settings: Mapping[str, Any]) -> list[int] | None:
    return next(filter(None, (w.get("block_structure") for w in _weight_formats(settings))), None)


def _refuse_other_methods(checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
    method = settings.get("quant_method")
    if method in ("fp8", "mxfp8", "fbgemm_fp8", "mxfp4", "bitsandbytes"):
        return
    if method == "modelopt":
        method = f"ModelOpt's {settings['quant_algo']}"
        if settings["quant_algo"] in (*_MODELOPT_FP8, None):  # None: only its attention cache
            return
    if method == "compressed-tensors":
        kinds = {
            (weights.get("type"), weights.get("num_bits"), weights.get("symmetric", True))
            for weights in _weight_formats(settings)
        }
        dense = (settings.get("sparsity_config") or {}).get("format", "dense") == "dense"
        if kinds == {("float", 8, True)} and dense and not settings.get("transform_config"):
            return
    if checkpoint.adapter:
        raise UserError(
            f"The base of {checkpoint.name} is already quantized ({method}). Set "
            "base_model_name_or_path in its adapter_config.json to the original model."
        )
    raise UserError(
        f"{checkpoint.name} is already quantized ({method}), and only plain FP8, MXFP4 and "
        "bitsandbytes can be decoded. Start from the original model."
    )
