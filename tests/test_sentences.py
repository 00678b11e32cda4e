"""sentence-transformers models. That library saves each source, and judges it and its exports."""

import json
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from support import families
from support.encoders import TEXTS, save_encoder
from support.tiers import quick, slow

import pipeline
from pipeline.engine.job import model_key
from pipeline.models.checkpoint import find_checkpoint
from pipeline.models.pretrained import open_checkpoint
from pipeline.models.sentences import POOLINGS
from pipeline.models.tasks import predict
from pipeline.report.tracking import Tracker
from pipeline.support.errors import UserError

PROMPTS = {"query": "which river ", "document": "the "}
MIXED = [" ".join(text.title().split()[: 2 + 3 * row]) for row, text in enumerate(TEXTS[:5])]
GENERAL, ENCODER = "config_sentence_transformers.json", "sentence_bert_config.json"


def edit(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def judge(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu")


def save_model(folder, pooling="mean", after=(), family=None, safe=True, **options):
    """`after` names modules. The tokenizer tells capitals from small letters."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    base = folder.with_name("base")
    if family:
        families.save(base, family, **families.OTHERS["T5ForConditionalGeneration"])
    else:
        edit(save_encoder(base, "embedding") / "tokenizer_config.json", do_lower_case=False)
    parts = [modules.Transformer(str(base)), modules.Pooling(64, pooling)]
    width = parts[1].get_embedding_dimension()
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for name in after:
            parts.append(
                {
                    "dense": modules.Dense(width, 32),
                    "linear": modules.Dense(width, 32, False, None),
                    "residual": modules.Dense(width, 32, True, torch.nn.GELU(), use_residual=True),
                    "norm": modules.LayerNorm(width),
                    "dropout": modules.Dropout(0.5),
                    "normalize": modules.Normalize(),
                }[name]
            )
            width = getattr(parts[-1], "out_features", width)
            for parameter in parts[-1].parameters():
                parameter.data += 0.1 * torch.randn_like(parameter)
    model = SentenceTransformer(modules=parts, device="cpu", **{"prompts": PROMPTS} | options)
    model.save(str(folder), create_model_card=False)
    edit(folder / ENCODER, modality_config={"text": parts[0].modality_config["text"]})
    for file in () if safe else folder.glob("[1-9]_*/model.safetensors"):
        torch.save(
            parts[int(file.parent.name[0])].state_dict(), file.with_name("pytorch_model.bin")
        )
        file.unlink()
    return folder


def save_elaborate(folder, **options):
    """Every setting at once, and no Normalize."""
    options |= {"default_prompt_name": "query", "truncate_dim": 24}
    save_model(folder, ("weightedmean", "cls"), ("dense", "norm"), **options)
    edit(folder / "1_Pooling/config.json", include_prompt=False)
    edit(folder / ENCODER, max_seq_length=10, do_lower_case=True)
    return folder


def assert_embeds_as_the_library(folder):
    model, theirs = open_checkpoint(find_checkpoint(str(folder))), judge(folder)
    encoder = model.rebuilt(model, torch.float32)
    for prompt in ("", *PROMPTS.values()):
        batch = model.tokenizer.batch(MIXED, prompt)
        output = predict(encoder, model.task, batch)[1]
        ours = model.task.sentences.embed(output.last_hidden_state, batch)
        expected = theirs.encode(MIXED, prompt=prompt, convert_to_tensor=True)
        torch.testing.assert_close(ours, expected, atol=2e-5, rtol=1e-4)


def logged(project, *settings):
    """The run's metrics, and the folder of its MLflow model."""
    metrics = project.compress(*settings, "tracking.log_model=true", "evaluate.uniform=false")
    client = mlflow.MlflowClient(Tracker(project.store, "bitbudget").uri)
    [run] = client.search_runs(
        [client.get_experiment_by_name("bitbudget").experiment_id], max_results=1
    )
    return metrics, client.download_artifacts(run.info.run_id, "model", str(project.output.parent))


@pytest.mark.parametrize("include_prompt", quick([True, False], False))
@pytest.mark.parametrize("pooling", [*map(slow, POOLINGS), POOLINGS[::-1]], ids=str)
def test_each_pooling_is_the_librarys(tmp_path, pooling, include_prompt):
    folder = save_model(tmp_path / "source", pooling)
    edit(folder / "1_Pooling/config.json", include_prompt=include_prompt)
    edit(folder / ENCODER, do_lower_case=True)
    assert_embeds_as_the_library(folder)


@pytest.mark.parametrize(
    "after",
    [
        ("residual", "residual", "norm", "normalize"),
        slow(("dense", "normalize")),
        slow(("linear", "linear")),
        slow(("normalize", "norm", "dropout", "dense")),
    ],
    ids="-".join,
)
def test_each_module_is_the_librarys(tmp_path, after):
    assert_embeds_as_the_library(save_model(tmp_path / "source", "mean", after, truncate_dim=20))


@pytest.mark.slow
def test_files_of_older_releases_and_padding_on_the_left(tmp_path):
    folder = save_model(tmp_path / "source")
    flags = {"pooling_mode_lasttoken": True, "pooling_mode_weightedmean_tokens": True}
    flags |= {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    settings = {"word_embedding_dimension": 64, "include_prompt": False, **flags}
    (folder / "1_Pooling/config.json").write_text(json.dumps(settings))
    (folder / ENCODER).write_text(json.dumps({"max_seq_length": 12, "do_lower_case": True}))
    edit(folder / "tokenizer_config.json", padding_side="left")
    assert_embeds_as_the_library(folder)


@pytest.mark.slow
def test_a_t5_encoder_embeds_without_a_decoder(tmp_path):
    folder = save_model(tmp_path / "source", "mean", ("linear", "normalize"), "T5EncoderModel")
    assert_embeds_as_the_library(folder)


def test_the_data_is_read_as_the_library_reads_it(project, tmp_path):
    project.model, project.text = save_elaborate(tmp_path / "source"), tmp_path / "titles.txt"
    project.text.write_text("\n".join(TEXTS).title())
    inputs, theirs = project.open("target=native"), judge(project.model)
    rows = {name: values[:2] for name, values in inputs.data.splits.rows["fit"].items()}
    ours = predict(families.stock(project.model), inputs.model.task, rows)[0].values
    options = {"normalize_embeddings": True, "convert_to_tensor": True}
    expected = [
        theirs.encode(text.title(), prompt_name=name, **options)
        for text, name in zip(TEXTS, sorted(PROMPTS), strict=False)
    ]
    torch.testing.assert_close(ours, torch.stack(expected), atol=1e-5, rtol=0)
    with pytest.raises(UserError, match=r"prompt fills .* Raise data\.length"):
        edit(project.model / GENERAL, prompts={"query": "the " * 6})
        project.open("target=native", "data.length=5")


@pytest.mark.parametrize(
    ("target", "safe"), [("native", False), slow("onnx", False), slow("onnx", True)]
)
def test_an_export_keeps_the_modules_and_is_measured_after_them(project, tmp_path, target, safe):
    project.model = save_elaborate(tmp_path / "source", safe=safe, prompts={"query": "which "})
    edit(project.model / GENERAL, prompts={"query": "which "})
    texts = [f"{word} {text}" for word, text in zip(("a", "b", "c", "d"), MIXED[1:], strict=True)]
    (report := tmp_path / "report.txt").write_text("\n".join(texts))
    settings = (f"target={target}", f"data.report_path={report}", "objective.bits=16")
    metrics, folder = logged(project, *settings, "search.schemes=[int4-g32-asym]")
    assert any("(Dense, LayerNorm) are measured" in note for note in metrics["notes"])
    assert not any(str(tmp_path) in note for note in metrics["notes"] if "pooling" in note)

    # The library reads the export's own files, with the encoder's weights written as floats.
    expanded = shutil.copytree(project.output / "model", tmp_path / "expanded")
    pipeline.load(project.output, packed=False).save_pretrained(expanded)
    exported, original = judge(expanded), judge(project.model)
    cosines = original.similarity_pairwise(exported.encode(texts), original.encode(texts))
    assert metrics["kl"] == pytest.approx(1 - float(cosines.mean()), rel=0.15)

    served = mlflow.pyfunc.load_model(folder)
    assert served.metadata.signature.outputs.inputs[0].shape == (-1, 24)
    for params in ({}, {"prompt_name": "document"}, {"prompt": "the river "}):
        expected = exported.encode(texts, **params)
        assert np.linalg.norm(served.predict(texts, params) - expected) < 0.02 * np.linalg.norm(
            expected
        )
    with pytest.raises(UserError, match=r"no prompt 'querry'.*'query'"):
        served.predict(texts, {"prompt_name": "querry"})

    # As version 1 was logged for a model with a Dense module: it pooled and normalized, no more.
    settings = {"format": "bitbudget-pyfunc", "version": 1, "task": "embedding-cls"}
    (tmp_path / "model/data/export/bitbudget.json").write_text(
        json.dumps(settings | {"file": "model"})
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(expanded)
    states = exported[0].model(**tokenizer(texts, padding=True, return_tensors="pt"))[0]
    expected = torch.nn.functional.normalize(states[:, 0]).detach().numpy()
    np.testing.assert_allclose(mlflow.pyfunc.load_model(folder).predict(texts), expected, atol=0.01)


@pytest.mark.parametrize(
    ("file", "settings", "named"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pooling by max"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, "pooling by cls and mean"),
        ("1_Pooling/config.json", {"include_prompt": False}, "include_prompt=false"),
        (GENERAL, {"truncate_dim": 8}, "truncate_dim"),
    ],
)
def test_a_gguf_refuses_a_setting_that_it_cannot_hold(project, tmp_path, file, settings, named):
    project.model = save_encoder(tmp_path / "source", "embedding")
    edit(project.model / file, **settings)
    with pytest.raises(UserError, match=f"no place for this model's {named},.*target=onnx"):
        project.open("target=llamacpp")


def test_each_modules_config_is_in_the_stores_key(tmp_path):
    folder, keys = save_model(tmp_path / "source", "mean", ("dense", "normalize")), set()
    for file, change in {
        "config.json": {"layer_norm_eps": 0.1},
        "1_Pooling/config.json": {"include_prompt": False},
        "2_Dense/config.json": {"activation_function": "torch.nn.ReLU"},
        ENCODER: {"max_seq_length": 9},
    }.items():
        edit(folder / file, **change)
        keys.add(model_key(open_checkpoint(find_checkpoint(str(folder)))))
    assert len(keys) == 4


def test_a_gguf_refuses_modules_before_any_work(project, tmp_path):
    project.model, project.store = save_elaborate(tmp_path / "source"), tmp_path / "store"
    with pytest.raises(UserError, match=r"Dense module, LayerNorm module.*do_lower_case"):
        project.compress("target=llamacpp")
    assert not (project.store / "calibrate").exists()


def test_what_is_not_understood_is_refused_by_name(tmp_path):
    source = save_model(tmp_path / "source", "mean", ("dense", "normalize"))
    listed = json.loads((source / "modules.json").read_text())

    def refusal(file, change):
        folder = shutil.copytree(source, tmp_path / "changed", dirs_exist_ok=True)
        if change is None:
            (folder / file).unlink()
        elif isinstance(change, dict):
            edit(folder / file, **change)
        else:
            (folder / file).write_text(json.dumps(change))
        with pytest.raises(UserError, match=str(folder)) as caught:
            open_checkpoint(find_checkpoint(str(folder)))
        return str(caught.value)

    def with_module(place, **entry):
        return [old | entry if at == place else old for at, old in enumerate(listed)]

    for file, change, named in [
        ("modules.json", with_module(2, type="sentence_transformers.models.CNN"), "CNN"),
        ("modules.json", with_module(2, type="my_code.Dense"), "my_code.Dense"),
        ("modules.json", with_module(0, kwargs=["task"]), "kwargs"),
        ("modules.json", with_module(2, path="../2_Dense"), "../2_Dense"),
        ("modules.json", [listed[0], listed[2]], "Transformer, Dense"),
        ("modules.json", [*listed, listed[2]], "damaged"),
        ("1_Pooling/config.json", {"pooling_mode": "attention"}, "attention"),
        ("1_Pooling/config.json", {"temperature": 2}, "temperature"),
        ("1_Pooling/config.json", None, "lacks 1_Pooling"),
        ("2_Dense/config.json", {"activation_function": "my_code.Tanh"}, "my_code.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"bias": False}, "linear.bias"),
        ("2_Dense/model.safetensors", None, "lacks 2_Dense"),
        ("3_Normalize/config.json", {"module_output_name": "other"}, "module_output_name"),
        (ENCODER, {"query_length": 32}, "query_length"),
        (ENCODER, {"max_seq_length": "long"}, "max_seq_length"),
        (ENCODER, {"modality_config": {"message": {}}}, "message"),
        (GENERAL, {"default_prompt_name": "lost"}, "lost"),
        (GENERAL, {"model_type": "SparseEncoder"}, "SparseEncoder"),
    ]:
        assert named in refusal(file, change)
    edit(source / ENCODER, query_length=32)
    assert open_checkpoint(find_checkpoint(str(source)), "regression").task.name == "regression"


@pytest.mark.parametrize(
    "name",
    [
        *map(slow, ("reranking", "token-classification", "masked-lm", "ViTForImageClassification")),
        slow("BertForSequenceClassification"),
    ],
)
def test_each_tasks_mlflow_model_has_a_signature_that_takes_its_inputs(project, tmp_path, name):
    save = families.save if "For" in name else save_encoder
    project.model = save(tmp_path / "source", name)
    settings = ("target=native", "data.path=null", "objective.bits=20", "search.schemes=[F16]")
    served = mlflow.pyfunc.load_model(logged(project, *settings)[1])
    original, [output] = families.stock(project.model), served.metadata.signature.outputs.inputs

    def assert_predicts(given, inputs):
        expected, found = original(**inputs).logits.detach().numpy(), served.predict(given)
        np.testing.assert_allclose(found, expected, atol=0.02 * abs(expected).max())
        assert output.shape == (*[-1] * (found.ndim - 1), found.shape[-1])

    assert served.metadata.signature.inputs
    if "Image" in name:
        pixels = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        return assert_predicts(pixels.numpy(), {"pixel_values": pixels})
    tokenizer = transformers.AutoTokenizer.from_pretrained(project.model)
    first, second = ["the river", "a garden by the river"], ["the garden", "which"]
    alone, paired = (
        tokenizer(*texts, padding=True, return_tensors="pt") for texts in ([first], [first, second])
    )
    if name != "reranking":
        assert_predicts(first, alone)
    if name in ("reranking", "BertForSequenceClassification"):
        assert_predicts(list(map(list, zip(first, second, strict=True))), paired)
        assert_predicts(pd.DataFrame({"text": first, "text_pair": second}), paired)
