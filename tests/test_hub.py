"""Finding a model: paths, and what comes from a hub."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants
from support import families, tiny
from support.hub import COMMIT, running_hub
from support.tiers import slow

from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.hollow import whole_sha256
from pipeline.models.pretrained import open_checkpoint
from pipeline.support.errors import UserError
from pipeline.support.files import file_digest
from pipeline.targets.registry import TARGETS

WEIGHTS = (".safetensors", ".bin", ".gguf")
# A GGUF stores this as a tensor.
LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 64}
LLAMA_3 |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """With an empty cache."""
    with running_hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        yield hub


def publish(hub, kind, scratch):
    """Gives the model's name on the hub, and its place on disk."""
    settings = {"shards": {"max_shard_size": "200KB"}, "gguf": {"rope_parameters": LLAMA_3}}
    folder = tiny.save_model(scratch / "model", **settings.get(kind, {}))
    hub.repositories["owner/model"] = folder
    if "pickle" in kind:
        state, zipped = families.stock(folder).state_dict(), kind == "pickle"
        torch.save(state, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
        (folder / "model.safetensors").unlink()
    if kind == "pickle":  # as one shard of an index
        (folder / "pytorch_model.bin").rename(folder / "part0.bin")
        index = {"weight_map": dict.fromkeys(state, "part0.bin")}
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    if kind == "gguf":
        source = open_checkpoint(find_checkpoint(str(folder)))
        originals = {layer.name: layer.original for layer in source.layers}
        TARGETS["llamacpp"](source).write(folder / "m.gguf", originals, source.encoded)
        return "owner/model/m.gguf", folder / "m.gguf"
    if kind == "bitsandbytes":
        pytest.importorskip("bitsandbytes")
        settings = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}
        load = transformers.AutoModelForCausalLM.from_pretrained
        load(folder, device_map="cpu", **settings).save_pretrained(scratch / "rounded")
        shutil.copytree(scratch / "rounded", folder, dirs_exist_ok=True)
    if kind == "adapter":
        import peft

        adapted = peft.get_peft_model(families.stock(folder), peft.LoraConfig(r=64))
        adapted.save_pretrained(scratch / "local")
        published = hub.repositories["owner/adapter"] = scratch / "adapter"
        path = shutil.copytree(scratch / "local", published) / "adapter_config.json"
        options = json.loads(path.read_text()) | {"base_model_name_or_path": "owner/model"}
        path.write_text(json.dumps(options))
        return "owner/adapter", scratch / "local"
    return "owner/model", folder


def outline(model):
    layers = [(layer.name, layer.rows, layer.cols, layer.original) for layer in model.layers]
    tokens = model.tokenizer(tiny.text(3))
    return layers, model.untouched, model.size_bytes, model.config.rope_parameters, tokens


@pytest.mark.parametrize(
    "kind",
    ["one file", "shards", *map(slow, ("adapter", "pickle", "old pickle", "gguf", "bitsandbytes"))],
)
def test_a_dry_run_fetches_only_headers(hub, tmp_path, kind):
    name, local = publish(hub, kind, tmp_path)
    whole = open_checkpoint(find_checkpoint(str(local)))
    checkpoint = find_checkpoint(name, headers_only=True)
    assert outline(open_checkpoint(checkpoint)) == outline(whole)
    assert checkpoint.revision == COMMIT
    assert checkpoint.base == ("owner/model" if kind == "adapter" else None)
    assert whole_sha256(checkpoint.shards[0]) == file_digest(whole.checkpoint.shards[0])
    sent = sum(size for file, size in hub.sent.items() if file.endswith(WEIGHTS))
    assert 0 < sent < 0.1 * whole.size_bytes

    fetched = open_checkpoint(find_checkpoint(name))  # no hollow file is taken for a whole one
    assert all(torch.equal(fetched.weight(layer), whole.weight(layer)) for layer in whole.layers)
    hub.sent.clear()
    assert find_checkpoint(name, headers_only=True).shards == fetched.checkpoint.shards
    assert not hub.sent


def test_the_hub_gives_one_form_of_the_weights(hub, tmp_path):
    name, folder = publish(hub, "shards", tmp_path)
    shards = {file.name for file in folder.glob("*.safetensors")}
    for other in ("pytorch_model.bin", "consolidated.safetensors", "m.gguf"):
        (folder / other).write_bytes(b"unused")
    find_checkpoint(name)
    assert {file for file in hub.sent if file.endswith(WEIGHTS)} == shards

    hub.repositories["owner/ggufs"] = tmp_path / "ggufs"
    shutil.copytree(folder, tmp_path / "ggufs", ignore=shutil.ignore_patterns("*.json", "model*"))
    with pytest.raises(UserError, match=r"owner/ggufs/model-bf16\.gguf"):
        find_checkpoint("owner/ggufs")


def test_a_dry_run_names_what_the_hub_cannot_give(hub, tmp_path):
    name, folder = publish(hub, "shards", tmp_path)
    shard = min(folder.glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        find_checkpoint(name, headers_only=True)
    with pytest.raises(UserError, match=r"has no file m\.gguf"):
        find_checkpoint(f"{name}/m.gguf", headers_only=True)
    hub.serves_ranges = False
    with pytest.raises(UserError, match="hf download"):
        find_checkpoint(name, headers_only=True)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *(
            (path, "no such folder")
            for path in ("./modle", "../modle", "/modle", "~/modle", "modle/", "a/b/modle")
        ),
        (r"C:\models\modle", "no such folder"),
        ("my modle", "no such folder"),
        ("runs/modle", "no such folder"),
        ("modle.gguf", "no such file"),
        ("./a/modle.gguf", "no such file"),
        ("runs/a/modle.gguf", "no such file"),
        ("owner/modle", "neither a folder nor a model"),
    ],
)
def test_a_mistyped_path_is_not_called_a_repository(hub, tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(UserError, match=message):
        find_checkpoint(name)
