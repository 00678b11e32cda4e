"""One contract for every target."""

import re
from dataclasses import replace

import pytest
import torch
from support import tiny
from support.exports import SCHEMES, open_model, write

import pipeline
from pipeline.algorithms.biases import rounded_bias
from pipeline.allocate.choices import Constraints, check_assignment, find_choices
from pipeline.formats.registry import parse_scheme
from pipeline.support.errors import UserError
from pipeline.targets.llamacpp.converter import CACHE_VARIABLE
from pipeline.targets.registry import TARGETS

DECODER_TARGETS = {name: target for name, target in TARGETS.items() if name != "onnx"}
every_target = pytest.mark.parametrize("name", DECODER_TARGETS)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    return open_model(tiny.save_model(folder, hidden_size=256, attention_bias=True))


@every_target
def test_every_legal_scheme_is_written_in_the_promised_bytes_and_read_back(source, name, tmp_path):
    target = TARGETS[name](source)
    waiting = [s for s in SCHEMES if any(target.allows(layer, s) for layer in source.layers)]
    while waiting:
        path = tmp_path / f"{len(waiting)}-{target.file}"
        written = write(target, path, [*waiting, source.stored_as])
        stored = target.read(path)
        for layer, encoded in written.items():
            read = stored.encoded(layer)
            assert (read.whole_scheme, read.inputs) == (encoded.whole_scheme, encoded.inputs)
            assert torch.equal(read.codes, encoded.codes), encoded.scheme.name
            assert torch.equal(read.decode(), encoded.decode()), encoded.scheme.name
        done = {encoded.whole_scheme for encoded in written.values()}
        assert done & set(waiting)
        waiting = [scheme for scheme in waiting if scheme not in done]
    for tensor in source.untouched:
        assert torch.equal(stored.tensor(tensor).float(), source.tensor(tensor).float())


@every_target
def test_the_defaults_load_with_int8_biases(source, name, tmp_path):
    target = TARGETS[name](source, TARGETS[name].options_type(int8_biases=True))
    path = tmp_path / target.file
    written = write(target, path, [*target.defaults(), source.stored_as])
    assert any("Biases" in note for note in target.notes) != target.stores_int8_biases
    assert target.file in target.snippet
    bias = "model.layers.0.self_attn.q_proj.bias"
    expected = rounded_bias(bias, source.tensor(bias))
    assert not torch.equal(expected, source.tensor(bias))
    for model in filter(None, (pipeline.load(path, packed=False), target.load(path))):
        assert torch.equal(model.get_parameter(bias).to(expected.dtype), expected)
        for layer, encoded in written.items():
            assert torch.equal(model.get_parameter(layer.parameter), encoded.decode())


@every_target
def test_a_scheme_that_the_runtime_lacks_is_refused(source, name):
    target = TARGETS[name](source)
    layer, plan = source.layers[1], {layer.name: layer.original for layer in source.layers}
    check_assignment(target, plan, "the plan")
    for scheme in [*SCHEMES, parse_scheme("int4-g7-asym")]:
        if not target.allows(layer, scheme):
            with pytest.raises(UserError, match="cannot be pinned"):
                find_choices(target, Constraints(pins={layer.name: scheme}))
    assert not target.allows(layer, parse_scheme("int4-g7-asym"))


@pytest.mark.parametrize(
    ("option", "takers"),
    [
        ({"fp8_cache": True}, {"transformers": 2, "vllm": 1}),
        ({}, {"transformers": 2, "vllm": 2, "llamacpp": 2, "mlx": 2, "native": 4}),
    ],
)
@every_target
def test_an_option_is_served_or_refused(source, name, option, takers):
    """`takers` gives the bytes of a cached value."""
    if name in takers:
        assert (
            TARGETS[name](source, TARGETS[name].options_type(**option)).cache_value_bytes
            == takers[name]
        )
    else:
        with pytest.raises(UserError, match=f"needs? target={next(iter(takers))}"):
            TARGETS[name](source, TARGETS[name].options_type(**option))


def test_a_target_takes_only_its_own_keys(project):
    assert project.open("target=vllm", "target.device=cpu").target.options.device == "cpu"
    # A logged config of an earlier release holds every target's keys, with their defaults.
    project.open("target=native", "target.tensor_parallel=1", "target.template=null")
    for overrides, message in (
        (["target=mlx", "target.tensor_parallel=2"], "needs target=vllm"),
        (["target=llamacpp", "target.tempalte=a"], "Did you mean target.template"),
        (["target=llamacpp", "target.dry_run=true"], "Unknown key target.dry_run"),
        (["target=vllm", "target.device=tpu"], "target.device=tpu: Input should be"),
    ):
        with pytest.raises(UserError, match=message):
            project.open(*overrides)


@pytest.mark.parametrize(
    ("kind", "settings", "takers"),
    [
        ("gpt2", {}, {"llamacpp", "mlx", "native"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {"native"}),
        ("gemma2", {"head_dim": 8}, {"transformers", "vllm", "mlx", "native"}),
        ("mixtral", {"num_local_experts": 4}, {"transformers", "vllm", "mlx", "native"}),
    ],
)
def test_a_refusal_names_a_target_that_takes_the_model(
    tmp_path, monkeypatch, kind, settings, takers
):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path / "no converter"))
    source = open_model(tiny.save_model(tmp_path, kind, **settings))
    for name, make in TARGETS.items():
        if name in takers:
            make(source)
            continue
        with pytest.raises(UserError) as refusal:
            make(source)
        assert re.search(r"[Uu]se target=(\w+)", str(refusal.value))[1] in takers


@pytest.mark.parametrize("change", [{"bare": "lm_head.weight"}, {"aliases": ("other",)}])
@pytest.mark.parametrize("name", ["llamacpp"])
def test_stock_targets_refuse_a_matrix_without_a_module_of_its_own(
    source, monkeypatch, name, change
):
    monkeypatch.setattr(source, "layers", (*source.layers, replace(source.layers[1], **change)))
    with pytest.raises(UserError, match=r"one module.*target=native"):
        TARGETS[name](source)


def test_a_table_of_positions_loads_from_a_native_file(tmp_path):
    source = open_model(tiny.save_model(tmp_path / "source", "gpt2"))
    write(TARGETS["native"](source), tmp_path / "model", [parse_scheme("Q8_0")])
    table = pipeline.load(tmp_path / "model", packed=False).transformer.wpe.weight
    assert torch.equal(table, source.tensor("transformer.wpe.weight").float())
