"""Judges compressed-tensors exports of every family by stock transformers."""

import torch

import pipeline
from pipeline.formats.registry import parse_scheme
from support import families

LLAVA = "LlavaForConditionalGeneration"
FAMILIES = [*families.DECODERS, LLAVA]
# By target=transformers.
REFUSED = {
    "granitemoe": "transformers cannot load this model's experts once they are quantized",
    "gpt_oss": "transformers cannot load this model's experts once they are quantized",
}
# By target=vllm.
REFUSED_BY_VLLM = {
    name: f"not known to load a quantized {name} model" for name in ("gpt_oss", "mamba")
}


def schemes(*names):
    return [parse_scheme(name) for name in names]


def stock_export(source, folder, **options):
    model, report = type(source.module).from_pretrained(folder, output_loading_info=True, **options)
    # compressed-tensors takes a packed module's unsaved buffers for parameters.
    report["missing_keys"] -= {name for name, _ in source.module.named_buffers()}
    assert not any(report.values()), report
    return model


@torch.no_grad()
def assert_same_logits(family, ours, theirs, tolerance=1e-4):
    """Of the median token, since a tie may send one to another expert."""
    for batch in families.batches(family):
        expected, logits = ours(**batch).logits, theirs(**batch).logits.float()
        assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < tolerance


def read_back(target, folder, written):
    """The export as `pipeline.load` gives it, which must hold just what was written."""
    ours, stored = pipeline.load(folder, packed=False), target.read(folder)
    for layer, encoded in written.items():
        assert stored.encoded(layer).scheme == encoded.scheme
        assert torch.equal(stored.encoded(layer).decode(), encoded.decode())
        assert torch.equal(layer.matrix(ours.get_parameter(layer.parameter)), encoded.decode())
    for name in target.source.untouched:
        assert torch.equal(stored.tensor(name), target.source.tensor(name))
    return ours
