"""MXFP4, NVFP4 and FP8 in blocks, with compressed-tensors and the gguf package as oracles."""

import json

import gguf
import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import families, tiny
from support.compressed import assert_same_logits, read_back, schemes, stock_export
from support.exports import open_model, write
from support.weights import correlated_hessian, normal, plain

import pipeline
from pipeline.algorithms.fake import Simulated
from pipeline.algorithms.rounding import encode
from pipeline.algorithms.solver import Solver, SolverOptions
from pipeline.allocate.choices import Constraints, find_choices
from pipeline.formats.fp4 import GGML_NVFP4, MXFP4, NVFP4
from pipeline.formats.inputs import INPUT_GROUPS, InputFormat, InputQuantizer
from pipeline.support.errors import UserError
from pipeline.targets.compressed.groups import input_arguments
from pipeline.targets.compressed.layout import module_encoded
from pipeline.targets.registry import TARGETS

every_fp4 = pytest.mark.parametrize("scheme", [MXFP4, GGML_NVFP4, NVFP4], ids=lambda s: s.name)


@every_fp4
def test_the_search_finds_the_best_of_all_scales(scheme):
    weight = normal(0, 8, 128) * normal(1, 8, 1).exp()
    scales = scheme.scales[(scheme.scales > 1e-3) & (scheme.scales < 100)]
    every = [{"scale": scale.expand(8, 128 // scheme.group)} for scale in scales]
    least = scheme.errors(weight, torch.ones(128), every).amin(0).sum()
    searched, unclipped = (
        (encode(weight, scheme, plain(128), search).decode() - weight).square().sum()
        for search in (True, False)
    )
    assert searched < 1.005 * least < unclipped


@pytest.mark.parametrize(
    "options", [SolverOptions(), SolverOptions(groups="dynamic"), SolverOptions(range="minmax")]
)
def test_weights_that_were_mxfp4_come_through_the_solver_unchanged(options):
    blocks = gguf.quantize(
        (normal(2, 32, 128) ** 3 * normal(3, 32, 1).mul(3).exp()).numpy(),
        gguf.GGMLQuantizationType.MXFP4,
    )
    weight = torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.MXFP4))
    solver = Solver(correlated_hessian(4, 128), options)
    encoded = solver.solve(weight, MXFP4, correlated_hessian(8, 32))
    assert torch.equal(encoded.decode(), weight)
    assert torch.equal(MXFP4.pack(encoded), torch.from_numpy(blocks).flatten())


@given(st.integers(0, 999), st.integers(-40, 40), st.integers(0, 24))
def test_a_global_scale_costs_nothing_but_in_the_faintest_groups(seed, size, spread):
    weight = normal(seed, 2, 32) * 2.0**size
    weight[1] /= 2**spread
    encoded = encode(weight, NVFP4, plain(32))
    stored = NVFP4.unpack(NVFP4.pack(encoded), 2, 32)
    scale = encoded.qparams["scale"]
    error = (stored.decode() - encoded.decode()).view(2, 2, 16).abs().amax(-1)
    assert not error[scale >= scale.max() / 2**13].any()
    assert error.max() <= scale.max() / 2**13


def test_another_tools_global_scale_need_not_be_a_power_of_two():
    tensors = {
        "weight_packed": torch.tensor([[0xF1] * 8], dtype=torch.uint8),
        "weight_scale": torch.tensor([[448.0]]).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([100.0]),
    }
    decoded = module_encoded(NVFP4, tensors, 1, 16).decode()
    assert decoded[0, :2].tolist() == pytest.approx([0.5 * 4.48, -6 * 4.48])


@every_fp4
def test_training_leaves_the_scales_storable(scheme):
    assert not list(Simulated(encode(normal(5, 2, 64), scheme, plain(64))).parameters())


@pytest.mark.parametrize("dtype", INPUT_GROUPS)
def test_inputs_are_rounded_as_compressed_tensors_rounds_them(dtype):
    x, form = normal(6, 2, 5, 256) * normal(7, 2, 5, 256).exp(), InputFormat.of(dtype)
    x[0, 0] = 0
    arguments = QuantizationArgs(**input_arguments(form))
    divisor = torch.tensor([16.0]) if form.static else None
    scale, zero = compute_dynamic_scales_and_zp(x, arguments, None, divisor)
    expected = fake_quantize(x, scale, zero, arguments, global_scale=divisor)
    rounding = InputQuantizer(form, 1 / 16 if form.static else None)
    torch.testing.assert_close(rounding.apply(x), expected, rtol=1e-6, atol=0)
    assert rounding.apply(x[..., :21]).shape == (2, 5, 21)


def test_stock_transformers_decodes_them_as_we_do(tmp_path):
    settings = {"hidden_size": 128, "intermediate_size": 192, "dtype": torch.float32}
    source = open_model(tiny.save_model(tmp_path / "source", **settings))
    target, folder = TARGETS["transformers"](source), tmp_path / "written"
    turns = schemes("F32", "NVFP4A16", "NVFP4A16", "MXFP4", "NVFP4A16", "fp8-block")
    written = write(target, folder, turns)
    assert {encoded.scheme for encoded in written.values()} == set(turns)
    model = target.load(folder)
    for layer, encoded in written.items():
        assert torch.equal(model.get_parameter(layer.parameter), encoded.decode()), layer.name
    ours = read_back(target, folder, written)
    assert_same_logits("llama", ours, model)
    assert_same_logits("llama", ours, stock_export(source, folder), 0.05)
    assert_same_logits("llama", ours, pipeline.load(folder, activations="float"), 1e-3)
    assert "bfloat16" in target.caveats({x.name: e.scheme for x, e in written.items()})[0]


@pytest.mark.parametrize("name", ["transformers", "vllm"])
def test_layers_that_vllm_fuses_share_a_global_scale(tmp_path, name):
    source = open_model(tiny.save_model(tmp_path / "source", hidden_size=256))
    source = source.changed(lambda key, x: x * 16 if "k_proj" in key or "up_proj" in key else x)
    target, folder = TARGETS[name](source), tmp_path / "written"
    read_back(target, folder, write(target, folder, [NVFP4] * 99 + [source.stored_as]))
    stored = load_file(folder / "model.safetensors")
    for fused in ("self_attn.q self_attn.k self_attn.v", "mlp.gate mlp.up"):
        keys = [f"model.layers.1.{x}_proj.weight_global_scale" for x in fused.split()]
        assert len({float(stored[key]) for key in keys}) == 1
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    assert config["format"] == "nvfp4-pack-quantized"


def test_transformers_decodes_experts_in_mxfp4(tmp_path):
    source = open_model(families.save(tmp_path / "source", "mixtral"))
    target, folder = TARGETS["transformers"](source), tmp_path / "written"
    written = write(target, folder, schemes("NVFP4A16", "MXFP4", "F32"))
    assert {e.scheme for layer, e in written.items() if layer.expert is not None} == {MXFP4}
    ours = read_back(target, folder, written)
    assert_same_logits("mixtral", ours, target.load(folder))
    assert_same_logits("mixtral", ours, stock_export(source, folder), 0.05)


@pytest.mark.parametrize(
    ("name", "scheme", "advice"),
    [("transformers", "NVFP4", "write NVFP4A16"), ("vllm", "NVFP4A4", "target.capability")],
)
def test_a_refusal_says_how_to_get_the_scheme(project, name, scheme, advice):
    with pytest.raises(UserError, match=advice):
        find_choices(TARGETS[name](open_model(project.model)), Constraints(schemes(scheme)))
