"""Runs llama.cpp's programs and its converter, and edits the files that they read."""

import functools
import json
import os
import statistics
import subprocess
import sys

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from pipeline.engine.evaluate import outputs
from pipeline.support.placement import IN_MEMORY
from pipeline.targets.llamacpp import launcher as gguf_launcher
from pipeline.targets.llamacpp import programs
from pipeline.targets.llamacpp.converter import FETCH, fetched_folder, find_converter
from support.tiers import program


def call(name, model, *arguments):
    return programs.call(program(name), model, *arguments)


def log_probabilities(model, text, length, chunks, tmp_path, *options):
    """llama.cpp's tokens, and its predictions in the second half of each chunk."""
    program(programs.PREDICTS)
    return programs.log_probabilities(model, text, length, chunks, "-t", 1, "-fa", "off", *options)


def original_of(source, weights=None):
    """What `prove` and `try_out` take for our side: by default, the source's own outputs."""
    return functools.partial(outputs, source, IN_MEMORY, weights or source)


def second_half(logits):
    return logits[:, logits.shape[1] // 2 : -1].log_softmax(-1).detach()


def kl(p, q):
    return float((p.exp() * (p - q)).sum(-1).mean())


def tokenize(model, text, tmp_path):
    (tmp_path / "sample.txt").write_bytes(text.encode())
    options = ("-f", tmp_path / "sample.txt", "--ids", "--log-disable", "--no-escape")
    return json.loads(call("llama-tokenize", model, *options))


def converter():
    """The pinned converter's folder. CI must have it."""
    if find_converter(None):
        return str(fetched_folder())
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"run `{FETCH}` first")


def convert_to_f32(folder, path, *options):
    """Through our launcher, since the converter knows no tiny tokenizer by its hash."""
    settings = json.dumps({"pre_tokenizer": "gpt-2", "has_heads": False, "implied": {}})
    script = f"{converter()}/convert_hf_to_gguf.py"
    command = [sys.executable, "-P", gguf_launcher.__file__, script, settings, folder, *options]
    command += ["--outfile", path, "--outtype", "f32"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return path


def edited(source, path, keys=None, tensors=None):
    """A copy of an F32 file. A new tensor is an array or (bytes, type), and None removes."""
    reader = gguf.GGUFReader(source)
    values = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
    values |= keys or {}
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    adders |= {str: writer.add_string, list: writer.add_array}
    for key, value in values.items():
        if key.endswith("charsmap"):
            writer.add_precompiled_charsmap(bytes(value))
        elif value is not None:
            adders[type(value)](key, value)
    for name, tensor in ({t.name: t.data for t in reader.tensors} | (tensors or {})).items():
        if tensor is not None:
            array, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, array, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


AWKWARD = "It's  1984427, we'LL see\n\n   x=y+1\tcafé Über 東京 🙂 the  42 <b>bold</b> a/\n/b "


def logits(model, ids):
    return second_half(AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids).logits)


def quantized_by_llamacpp(project, path, preset="Q4_0"):
    """From our own float file, which holds no trace if the built-in writer made it."""
    inputs = project.open("target=llamacpp")
    model, whole = inputs.model, path.with_name("float.gguf")
    inputs.target.write(whole, {x.name: x.original for x in model.layers}, model.encoded)
    subprocess.run([program("llama-quantize"), whole, path, preset], check=True)
    return path


def embeddings(path, prompt, *options):
    """The program sometimes loses a part of what it prints, so its usual output counts."""
    options = ("-p", prompt, "--embd-output-format", "array", *options)
    outputs = (call("llama-embedding", path, *options) for _ in range(10))
    return torch.tensor(json.loads(statistics.mode(text for text in outputs if "]]" in text)))
