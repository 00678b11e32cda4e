"""One short run of SmolLM2-135M, read back by llama.cpp."""

import json
import pydoc_data.topics

from support.llamacpp import AWKWARD, call
from tokenizers import Tokenizer

from pipeline.models.checkpoint import find_checkpoint


def test_smollm2_to_gguf(project, tmp_path):
    project.model, project.text = "HuggingFaceTB/SmolLM2-135M", tmp_path / "prose.txt"
    project.text.write_text(pydoc_data.topics.topics["objects"] + pydoc_data.topics.topics["types"])
    small = ("data.samples=8", "data.length=128", "data.search_samples=2", "data.report_samples=2")
    overrides = ("target=llamacpp", "sensitivity.rows=16", "evaluate.uniform=false", *small)
    metrics = project.compress(*overrides, "calibrate.precision=auto")
    assert 0.995 * metrics["budget_bytes"] < metrics["bytes"] <= metrics["budget_bytes"]
    assert metrics["kl"] < 0.06

    path = project.output / "model.gguf"
    (tmp_path / "sample.txt").write_text(AWKWARD, "utf-8")
    ids = call("llama-tokenize", path, "-f", tmp_path / "sample.txt", "--ids", "--log-disable")
    rules = find_checkpoint(project.model).folder / "tokenizer.json"  # its class drops some of them
    assert json.loads(ids) == Tokenizer.from_file(str(rules)).encode(AWKWARD).ids
    prompt = ("-p", "one, two, three, four,", "-n", 4, "--temp", 0, "-c", 64, "-no-cnv")
    assert "five" in call("llama-completion", path, *prompt)
