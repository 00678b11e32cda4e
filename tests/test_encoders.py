"""The tasks of encoders, and their exports in onnxruntime and llama.cpp."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from support import families, llamacpp
from support.encoders import CLASSES, TEXTS, save_encoder
from support.exports import SCHEMES, open_model, write
from support.tiers import quick

import pipeline
from pipeline.algorithms.rounding import encode, plain_feedback
from pipeline.engine.hessians import curvatures
from pipeline.formats.inputs import InputQuantizer, to_uint8_levels
from pipeline.formats.registry import parse_scheme
from pipeline.models.batches import values_of
from pipeline.models.divergence import rank_agreement
from pipeline.models.tasks import TASKS
from pipeline.support.errors import UserError
from pipeline.targets.onnx.reader import OnnxSession
from pipeline.targets.onnx.target import Onnx

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def save_rows(folder, task):
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(TEXTS)]
    if task == "reranking":
        rows = [{"query": "the river", "passage": r["text"], "label": r["label"]} for r in rows]
    if task == "token-classification":
        rows = [{"tokens": t.split(), "ner_tags": ["positive"] * len(t.split())} for t in TEXTS]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "rows.jsonl"


def in_onnxruntime(folder, inputs):
    session = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    return torch.tensor(session.run(None, {name: x.numpy() for name, x in inputs.items()})[0])


@pytest.mark.parametrize("task", quick(list(CLASSES), "embedding"))
def test_each_task_goes_from_one_command_to_onnxruntime(project, tmp_path, task):
    project.model, project.text = save_encoder(tmp_path / "source", task), save_rows(tmp_path, task)
    metrics = project.compress("target=onnx", "objective.bits=12")
    assert metrics["task"] == task
    assert metrics["proved_by"] == f"onnxruntime {onnxruntime.__version__}"
    assert metrics["bytes"] == (project.output / "model/onnx/model.onnx").stat().st_size
    assert metrics["bits"] <= 12
    assert 0 < metrics["kl"] < 0.05
    own = {"embedding": "neighbours", "reranking": "rank_agreement"}.get(task, "top1")
    assert metrics[own] > 0.6
    assert "accuracy" in metrics
    assert str(tmp_path).encode() not in (project.output / "model/onnx/model.onnx").read_bytes()
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.output / "model")
    for texts in (TEXTS[:1], TEXTS[:5]):  # neither the batch nor the length is fixed
        inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        original = values_of(families.stock(project.model)(**inputs))
        error = in_onnxruntime(project.output / "model", inputs) - original
        assert error.norm() < 0.2 * original.norm()


@pytest.mark.parametrize("name", quick(["BertForMaskedLM", "ViTForImageClassification"]))
def test_the_graph_holds_our_codes_exactly_in_the_promised_bytes(tmp_path, name):
    source = open_model(families.save(tmp_path / "source", name))
    target = Onnx(source)
    schemes = [*target.defaults(), *SCHEMES, parse_scheme("int4-channel-sym")]
    waiting = [s for s in dict.fromkeys(schemes) if any(target.allows(x, s) for x in source.layers)]
    inputs = families.batches(name)[0]
    if "input_ids" in inputs:
        ones = torch.ones_like(inputs["input_ids"])
        inputs |= {"attention_mask": ones, "token_type_ids": 0 * ones}
    while waiting:
        path = tmp_path / str(len(waiting))
        written = write(target, path, [*waiting, source.stored_as])
        for layer, encoded in written.items():
            assert torch.equal(target.read(path).encoded(layer).decode(), encoded.decode())
        ours = source.rebuilt(target.read(path), torch.float32)(**inputs).logits
        assert (in_onnxruntime(path, inputs) - ours).norm() < 0.1 * ours.norm()
        waiting = [s for s in waiting if s not in {e.whole_scheme for e in written.values()}]


@pytest.mark.parametrize("shift", [-9.0, 0.0, 1.5, 9.0])
def test_a_batch_is_rounded_as_onnxruntime_rounds_it(shift):
    graph = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21]>
        rounding (float[2, 5, 64] x) => (float[2, 5, 64] y) {
            codes, step, zero = DynamicQuantizeLinear(x)
            y = DequantizeLinear(codes, step, zero)
        }"""
    )
    x = shift + torch.randn(2, 5, 64, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(to_uint8_levels(x), OnnxSession(graph.SerializeToString())(x=x))
    assert not to_uint8_levels(0 * x).any()


@pytest.mark.parametrize("scheme", ["W8A8-batch", "W8A8-static", "int8-g64-sym", "F32"])
def test_each_kind_of_product_adds_its_bias_once(scheme):
    from pipeline.targets.onnx import layers as onnx_layers
    from pipeline.targets.onnx.writer import as_file

    scheme, generator = parse_scheme(scheme), torch.Generator().manual_seed(0)
    weight, x, bias = (
        torch.randn(*shape, generator=generator) for shape in ((8, 64), (3, 64), (8,))
    )
    encoded = encode(weight, scheme.weights, plain_feedback(torch.eye(64)))
    if form := scheme.activations:
        encoded = replace(encoded, inputs=InputQuantizer(form, 1 / 32 if form.static else None))
    arrays = {f"w.{key}": array for key, array in onnx_layers.to_arrays(encoded).items()}
    tensors = [onnx_layers.stored(*item) for item in (arrays | {"bias": bias}).items()]
    ends = [[onnx.helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, None)] for end in "xy"]

    def run(*given):
        nodes = onnx_layers.product("w", scheme, 8, 64, given, "y")
        graph = onnx.helper.make_graph(nodes, "product", *ends, tensors)
        return OnnxSession(as_file(graph).SerializeToString())(x=x)

    torch.testing.assert_close(run("x", "bias"), run("x") + bias)


def test_a_pooled_tasks_hessian_counts_the_errors_that_its_tokens_share(project, tmp_path):
    """Such as the same shift of each token's state, which pooling does not average away."""
    project.model = save_encoder(tmp_path / "source", "embedding")
    calibrated = project.calibrated("target=native", "data.samples=96")
    model, module = calibrated.rounder.model, families.stock(project.model)
    layer = next(x for x in model.layers if x.name == "encoder.layer.1.output.dense")
    given = model, calibrated.rounder.placement, calibrated.rounder.calibration, [layer], ""
    [(_, plain)], [(_, curvature)] = (curvatures(*given, mix) for mix in (0.0, 1.0))
    weighted = calibrated.rounder.calibration.fisher[layer.name]["sizes"].sum() * curvature.hessian

    def vectors():
        outputs = [(module(**batch).last_hidden_state, batch) for batch in calibrated.batches.fit]
        return torch.cat([TASKS["embedding"].select(*pair, None).values for pair in outputs])

    direction, before = torch.linalg.eigh(plain.hessian).eigenvectors[:, -1], vectors()
    error = (
        1e-2 * torch.randn(layer.rows, 1, generator=torch.Generator().manual_seed(0)) * direction
    )
    module.get_parameter(layer.parameter).add_(error)
    measured = TASKS["embedding"].divergence(before, vectors()).mean()
    predicted = 0.5 * curvature.rows @ ((error @ weighted) * error).sum(1)
    assert 0.5 < predicted / measured < 2


def test_rank_agreement_is_the_share_of_pairs_in_order():
    scores = torch.tensor([1.0, 2, 3, 4])
    assert rank_agreement(scores, scores) == 1
    assert rank_agreement(scores[[1, 0, 2, 3]], scores) == pytest.approx(5 / 6)


def test_tags_that_the_model_lacks_are_named(project, tmp_path):
    project.model, project.text = (
        save_encoder(tmp_path / "m", "token-classification"),
        tmp_path / "a.json",
    )
    project.text.write_text(json.dumps([{"tokens": ["a"], "tags": ["B-PER"]}]))
    with pytest.raises(UserError, match=r"model lacks.*NEGATIVE, POSITIVE"):
        project.open("target=native")


@pytest.mark.slow
def test_an_embedding_model_runs_in_llamacpp(project):
    real, text = "sentence-transformers/all-MiniLM-L6-v2", "the river runs past the garden"
    project.model = real
    project.compress(
        "target=llamacpp", "search.schemes=[Q8_0]", "objective.bits=16", "evaluate.uniform=false"
    )
    theirs = llamacpp.embeddings(project.output / "model.gguf", text)
    inputs = transformers.AutoTokenizer.from_pretrained(real)(text, return_tensors="pt")
    outputs = values_of(pipeline.load(project.output, families.stock(real), packed=False)(**inputs))
    ours = TASKS["embedding"].select(outputs, {}, None).values
    assert (theirs - ours).norm() < 0.05 * ours.norm()
