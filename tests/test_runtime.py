"""The packed products on every vector path, and whole models through `pipeline.load`."""

import copy
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from support import tiny
from support.packed import CORE, IDS, REST
from support.weights import normal, plain
from transformers import AutoModelForCausalLM
from transformers.integrations.bitnet import pack_weights

import pipeline
from bitkernels import reference
from bitkernels.vectors import available_paths, using_path
from pipeline.algorithms.rounding import encode
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded
from pipeline.runtime import fused
from pipeline.runtime.matrix import PackedMatrix
from pipeline.runtime.modules import weight_bytes
from pipeline.support.errors import UserError

# Their scales or offsets are sums or products of stored fields.
ROUNDED_TO_FP16 = ("binary-g32-asym", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS")


def cases():
    for name in CORE + REST:
        for path in available_paths():
            quick = name in CORE and (path != "portable" or name == CORE[0])
            yield pytest.param(name, path, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "path"), list(cases()))
def test_products_equal_the_reference(name, path):
    scheme = parse_scheme(name)
    cols = next(cols for cols in (130, 144, 96, 512) if scheme.fits(cols))
    spread = 0 if "tensor" in name else 3  # under one scale, small rows would be all zeros
    weight, x = normal(0, 37, cols) * normal(1, 37, 1).mul(spread).exp(), normal(2, 7, cols)
    x[1, 3], many = 40, normal(3, 53, cols)  # an outlier, and enough tokens to decode each tile
    encoded, bias = encode(weight, scheme, plain(cols)), 0.1 * weight[:, 0]
    dense, matrix = encoded.decode(), PackedMatrix(encoded, bias)

    def close(found, expected, tolerance):
        return ((found - expected).norm(dim=0) <= tolerance * expected.norm(dim=0)).all()

    with using_path(path):
        held = matrix.decode()
        assert close(held.T, dense.T, 1e-3 if name in ROUNDED_TO_FP16 else 1e-7)
        assert close(matrix.multiply(x, int8=False), x @ held.T + bias, 1e-5)
        assert close(matrix.multiply(many, int8=False), many @ held.T + bias, 1e-5)
        rounded = x if matrix.dense else torch.from_numpy(reference.quantize_blocks(x.numpy()))
        assert close(matrix.multiply(x), rounded @ held.T + bias, 5e-4)
        assert torch.equal(matrix.take(torch.tensor([36, 0, 36])), held[[36, 0, 36]])


@pytest.mark.parametrize("path", available_paths())
@pytest.mark.parametrize(
    "name", ["binary", "ternary", pytest.param("int8-channel-sym", marks=pytest.mark.slow)]
)
def test_integer_products_are_exact(name, path):
    scheme, rng = parse_scheme(name), np.random.default_rng(0)
    for cols in (4, 130, 256):
        codes = torch.from_numpy(rng.integers(len(scheme.levels), size=(19, cols), dtype=np.uint8))
        codes[0], codes[1] = 0, len(scheme.levels) - 1
        encoded = Encoded(scheme, codes, {"scale": torch.ones(19, 1)})
        extremes = torch.tensor([[127], [-127]]).expand(2, cols)
        x = torch.cat(
            [torch.eye(cols).long(), extremes, torch.tensor(rng.integers(-127, 128, (3, cols)))]
        )
        with using_path(path):
            found = PackedMatrix(encoded).multiply_integers(x.to(torch.int8))
        assert torch.equal(found.long(), x @ encoded.decode().long().T)


@pytest.mark.slow
def test_the_vnni_path_compiles_to_its_instructions(tmp_path):
    """On any x86 machine. The tests above run it only where the processor has it."""
    script = """
from bitkernels import tiles, xnor
from bitkernels.tiles import Format, Kind, Mode
def assembly(kernel): return kernel._library.get_asm_str()
for form in (Format(Kind.TABLE, 4), Format(Kind.OFFSET, 5), Format(Kind.ZERO_POINT, 8, True)):
    assert "vpdpbusd" in assembly(tiles.kernel("vnni", Mode.INT8, form))
assert "vpopcntd" in assembly(xnor.kernel("vnni", False))
assert "vpshufb" in assembly(xnor.kernel("vnni", True))
"""
    features = "avx2 fma f16c avx512f avx512bw avx512vl avx512vnni avx512vpopcntdq"
    env = {"NUMBA_CPU_NAME": "icelake-server", "NUMBA_CACHE_DIR": str(tmp_path)}
    env["NUMBA_CPU_FEATURES"] = ",".join(f"+{name}" for name in features.split())
    subprocess.run([sys.executable, "-c", script], env=os.environ | env, check=True)


@pytest.mark.slow
@pytest.mark.skipif(available_paths()[-1] != "avx2", reason="the emulation stands in on AVX2 only")
def test_the_vnni_path_is_right_with_its_instructions_emulated(tmp_path):
    here = Path(__file__).parent
    tests = [here / "test_runtime.py", here / "test_bits.py", "-k", "vnni and products", "-q"]
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, here / "support/scripts/emulated_vnni.py", *tests], env=env, check=True
    )


def test_a_path_that_the_processor_lacks_is_refused():
    with pytest.raises(ValueError, match="no path"), using_path("neon"):
        pass


def logits_by_steps(model, ids, prompt=5):
    output = model(ids[:, :prompt], use_cache=True)
    found = [output.logits]
    for place in range(prompt, ids.shape[1]):
        output = model(ids[:, place : place + 1], past_key_values=output.past_key_values)
        found.append(output.logits)
    return torch.cat(found, 1)


@pytest.mark.parametrize(
    ("kind", "target", "settings"),
    [
        ("llama", "llamacpp", {}),
        ("qwen3", "transformers", {"head_dim": 16, "tie_word_embeddings": False}),
        (
            "qwen2",
            "native",
            {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}},
        ),
        ("mistral", "transformers", {"sliding_window": 20}),
        ("gpt2", "llamacpp", {}),
    ],
)
def test_an_export_runs_packed_and_fused(project, tmp_path, monkeypatch, kind, target, settings):
    project.model = tiny.save_model(tmp_path / "source", kind, **settings)
    inputs, steps = project.open(f"target={target}"), []
    model, writer = inputs.model, inputs.target
    names = ("Q8_0", "Q5_1") if target == "llamacpp" else ("BF16", "int3-g16-asym")
    schemes = {x.name: parse_scheme(names[not x.lookup]) for x in model.layers}
    encoded = {x: encode(model.weight(x), schemes[x.name], plain(x.cols)) for x in model.layers}
    path = tmp_path / writer.file
    writer.write(path, schemes, encoded.get)
    ids = torch.arange(3, 93)[None]  # past the first buffer of the cache
    reloaded = writer.load(path) or model.rebuilt(writer.read(path), torch.float32)
    expected = reloaded(ids).logits.detach()

    step = fused.decode_step
    monkeypatch.setattr(fused, "decode_step", lambda *args: steps.append(step(*args)))
    exact = pipeline.load(path, activations="float")
    torch.testing.assert_close(logits_by_steps(exact, ids), expected, atol=2e-4, rtol=1e-3)
    assert len(steps) == {"gpt2": 0, "mistral": 14}.get(kind, 85)
    fast = copy.deepcopy(pipeline.load(path))
    assert 0 < (logits_by_steps(fast, ids) - expected).norm() < 0.03 * expected.norm()
    assert weight_bytes(fast) < 0.45 * 4 * model.parameters

    dense, options = pipeline.load(path, packed=False), {"max_new_tokens": 12, "do_sample": False}
    for more in ({}, {"num_beams": 2}):
        assert torch.equal(*(m.generate(IDS[:, :4], **options, **more) for m in (exact, dense)))
    assert pipeline.is_quantized(path)
    assert not pipeline.is_quantized(project.model)
    assert pipeline.quantization_info(path)["schemes"][names[1]] == len(schemes) - 1


@pytest.mark.slow
def test_a_file_that_is_cut_short_is_refused(project):
    project.compress("target=llamacpp", "search.schemes=[Q8_0]", "objective.bits=12")
    path = project.output / "model.gguf"
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(UserError, match="not a whole GGUF"):
        pipeline.load(project.output)


@pytest.mark.parametrize("linear_class", ["bitlinear", "autobitlinear"])
def test_a_bitnet_checkpoint_gives_the_logits_of_transformers(tmp_path, linear_class):
    folder = tiny.save_model(tmp_path / "float", "bitnet", dtype=torch.float32, hidden_act="relu2")
    tensors = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    del tensors["lm_head.weight"]
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = pack_weights((tensors[name] / 0.08).round().clamp(-1, 1).to(torch.int8))
        tensors[f"{name}_scale"] = torch.tensor([2.5 if "v_proj" in name else 0.1]) ** (
            -1 if linear_class == "bitlinear" else 1
        )
    folder = shutil.copytree(folder, tmp_path / "packed")
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "bitnet", "linear_class": linear_class}
    (folder / "config.json").write_text(json.dumps(config))
    with torch.compiler.set_stance("force_eager"), torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(IDS).logits
    # An input that lies between two int8 codes may round either way.
    assert (pipeline.load(folder)(IDS).logits - expected).norm() < 5e-3 * expected.norm()
    assert pipeline.quantization_info(folder)["schemes"]["ternary2-tensor"] == 14
