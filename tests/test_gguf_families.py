"""Real llama.cpp judges the GGUF of each family that is made from a template."""

import pytest
import torch
from support import tiny
from support.exports import open_model, write
from support.gguf_families import SHAPES, save
from support.llamacpp import converter, kl, log_probabilities, logits, second_half
from support.tiers import quick

import pipeline
from pipeline.formats.registry import parse_scheme
from pipeline.targets.llamacpp.options import LlamaCppOptions
from pipeline.targets.llamacpp.target import LlamaCpp


@pytest.mark.parametrize("family", quick(SHAPES, "deepseek_v3"))
def test_llama_cpp_computes_what_we_read_from_the_file(tmp_path, family):
    source = open_model(save(tmp_path / "source", family))
    options = LlamaCppOptions(converter=converter(), cache=tmp_path / "cache")
    target, path = LlamaCpp(source, options), tmp_path / "model.gguf"
    assert not any("cannot be traced" in note for note in target.notes)
    schemes = [*map(parse_scheme, ["Q4_0", "IQ4_NL", "Q4_1"]), source.stored_as]
    written = write(target, path, schemes)
    packed = sum(x.parameters for x, encoded in written.items() if not encoded.scheme.is_float)
    assert packed > 0.5 * source.parameters
    loaded, stored = pipeline.load(path, packed=False), target.read(path)
    for layer, encoded in written.items():
        assert torch.equal(stored.encoded(layer).decode(), encoded.decode()), layer.name
    for name in source.untouched:
        assert torch.allclose(loaded.state_dict()[name], source.tensor(name).float(), atol=1e-6)
    ids, theirs = log_probabilities(path, tiny.text(), 64, 2, tmp_path)
    ours, original = second_half(loaded(ids).logits), logits(tmp_path / "source", ids)
    # llama.cpp also rounds activations to 8 bits.
    assert kl(ours, theirs) < 0.1 * kl(original, ours)
