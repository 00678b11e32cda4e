"""Edits saved models into the kinds that users have."""

import json

import torch
from safetensors.torch import load_file, save_file

from support import tiny


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, edit):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def save_mxfp4(folder):
    def pack(tensors):
        generator = torch.Generator().manual_seed(0)
        for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, cols, rows = tensors.pop(key).shape
            grid = (experts, rows, cols // 32)
            tensors[f"{key}_blocks"] = torch.randint(256, (*grid, 16), generator=generator).byte()
            tensors[f"{key}_scales"] = torch.randint(118, 123, grid, generator=generator).byte()

    shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
    tiny.save_model(folder, "gpt_oss", tie_word_embeddings=False, **shape)
    edit_tensors(folder / "model.safetensors", pack)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return folder
