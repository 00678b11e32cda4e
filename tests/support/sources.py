"""Each kind of source that users have, made from a plain model."""

import json
import shutil

import torch

from pipeline.targets.registry import TARGETS
from support import families
from support.checkpoints import edit_json, edit_tensors
from support.exports import open_model


def train(module, folder, **options):
    """An adapter in which everything that peft would train has moved."""
    import peft

    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(1)
        adapted = peft.get_peft_model(module, peft.LoraConfig(r=4, lora_alpha=6, **options))
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return adapted


def to_fp8(folder, settings, scale_name, block):
    """Round each projection, with a scale for each block. Returns the decoded weights."""
    decoded = {}

    def round_all(tensors):
        tensors["mtp.fc_proj.weight"] = torch.randn(64, 64)
        for key in [key for key in tensors if key.endswith("_proj.weight")]:
            weight = tensors[key].float()
            rows, cols = block(*weight.shape)
            scales = torch.max_pool2d(weight.abs()[None], (rows, cols), ceil_mode=True)[0] / 448
            spread = torch.kron(scales, torch.ones(rows, cols))[: len(weight), : weight.shape[1]]
            tensors[key] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[key + scale_name] = scales.flatten() if scales.numel() == 1 else scales
            decoded[key] = (tensors[key].float() * spread).bfloat16()

    edit_tensors(folder / "model.safetensors", round_all)
    edit_json(folder / "config.json", quantization_config=settings)
    return decoded


def in_blocks(*block):
    return {"quant_method": "fp8", "weight_block_size": block}, "_scale_inv", lambda *_: block


def save_pickles(source, folder, shards=1, **options):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    state = families.stock(source).state_dict()  # with both names of the tied table
    names = ["pytorch_model.bin"] if shards == 1 else [f"part{n}.bin" for n in range(shards)]
    files = {key: names[number % shards] for number, key in enumerate(state)}
    for name in names:
        torch.save({k: t for k, t in state.items() if files[k] == name}, folder / name, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def save_gguf(folder, path):
    source = open_model(folder)
    originals = {layer.name: layer.original for layer in source.layers}
    TARGETS["llamacpp"](source).write(path, originals, source.encoded)
    return path
