"""What an ONNX export promises on any processor, in any batch and at any size."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.encoders import TEXTS, save_encoder
from support.exports import open_model, write

import pipeline
from pipeline.formats.inputs import InputQuantizer
from pipeline.formats.registry import parse_scheme
from pipeline.formats.schemes import Encoded
from pipeline.models.batches import values_of
from pipeline.models.layers import Layer
from pipeline.support.errors import MismatchError
from pipeline.targets.foreign import weight_files
from pipeline.targets.onnx.reader import OnnxSession
from pipeline.targets.onnx.target import DEFAULTS, Onnx
from pipeline.targets.registry import open_export

onnx = pytest.importorskip("onnx")
graphs = pytest.importorskip("pipeline.targets.onnx.graph")
onnx_layers = pytest.importorskip("pipeline.targets.onnx.layers")
writer = pytest.importorskip("pipeline.targets.onnx.writer")

GRAPH = "onnx/model.onnx"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    """Its graph is traced once."""
    source = open_model(save_encoder(tmp_path_factory.mktemp("source"), "token-classification"))
    return Onnx(source, Onnx.options_type(cache=tmp_path_factory.mktemp("cache")))


def defaults(target):
    """Those that fit a width of 64. The tables come first, and take no integer products."""
    return [scheme for scheme in target.defaults() if scheme.fits(64)]


@pytest.fixture
def export(target, tmp_path):
    """With the default schemes."""
    written = write(target, tmp_path / "model", defaults(target))
    assert set(defaults(target)) == {encoded.whole_scheme for encoded in written.values()}
    return tmp_path / "model"


def batch_of(target, texts):
    return dict(target.source.tokenizer(texts, padding=True, return_tensors="pt"))


def prove(target, folder):
    module = target.source.rebuilt(stored := target.read(folder), torch.float32)
    return stored.prove(lambda batch: values_of(module(**batch)), [batch_of(target, TEXTS[:8])])


def edit_graph(folder, change):
    proto = onnx.load(folder / GRAPH)
    change(proto.graph)
    onnx.save(proto, folder / GRAPH)


def sign_weights(graph):
    """As in the first format."""
    for node in (x for x in graph.node if x.op_type == "MatMulIntegerToFloat" and x.input[5]):
        [codes] = [x for x in graph.initializer if x.name == node.input[1]]
        codes.data_type, node.input[5] = onnx.TensorProto.INT8, ""
        codes.raw_data = bytes(code ^ 128 for code in codes.raw_data)


def test_a_text_gives_the_same_result_beside_any_others(target, export, tmp_path):
    def neighbours_effect(folder):
        batch, session = batch_of(target, TEXTS[:8]), OnnxSession(folder / GRAPH)
        alone = session(**{name: values[:1] for name, values in batch.items()})
        return (session(**batch)[:1] - alone).norm() / alone.norm()

    assert neighbours_effect(export) < 1e-5
    by_batch = parse_scheme("W8A8-batch")
    write(target, tmp_path / "asked", [by_batch, target.source.stored_as])
    assert neighbours_effect(tmp_path / "asked") > 1e-3
    assert "depends on the other inputs" in target.caveats({"layer": by_batch})[0]


def test_the_folder_is_laid_out_for_the_libraries_that_serve_it(export):
    backend = pytest.importorskip("sentence_transformers.backend.utils")
    exports_again, found = backend.backend_should_export(
        export, True, {}, "model.onnx", "*.onnx", "ONNX"
    )
    assert not exports_again
    assert f"{found['subfolder']}/{found['file_name']}" == GRAPH
    settings = json.loads((export / "config.json").read_text())["transformers.js_config"]
    assert settings == {"dtype": "fp32", "use_external_data_format": False}


def test_an_export_of_the_first_format_still_opens(target, export):
    """Its graph lay at the top, and its integer products had signed weights."""
    write(target, export, [*defaults(target), parse_scheme("W8A8-static")])
    batch = batch_of(target, TEXTS[:2])
    expected = pipeline.load(export / GRAPH, packed=False)(**batch).logits

    edit_graph(export, sign_weights)
    old = (export / GRAPH).rename(export / "model.onnx")
    assert weight_files(export) == [old]
    for place in (export, old):
        assert torch.equal(pipeline.load(place, packed=False)(**batch).logits, expected)


def test_a_model_that_may_pass_the_limit_keeps_its_tensors_beside_the_graph(
    target, export, tmp_path, monkeypatch
):
    monkeypatch.setattr(writer, "_MOST_BYTES", target.source.size_bytes)
    split, folder = Onnx(target.source, target.options), tmp_path / "split"
    written = write(split, folder, defaults(target))
    assert weight_files(folder) == [folder / GRAPH, folder / f"{GRAPH}_data"]
    assert (folder / GRAPH).stat().st_size < (export / GRAPH).stat().st_size / 2
    for layer, encoded in written.items():
        assert torch.equal(open_export(folder).encoded(layer).decode(), encoded.decode())
    batch = batch_of(target, TEXTS[:2])
    assert torch.equal(split.load(folder)(**batch), target.load(export)(**batch))
    assert prove(split, folder)
    settings = json.loads((folder / "config.json").read_text())["transformers.js_config"]
    assert settings["use_external_data_format"]


def test_onnxruntime_vouches_for_a_sound_graph_alone(target, export):
    assert prove(target, export).startswith("onnxruntime 1.")

    write(target, export, [parse_scheme("int4-g32-asym")])

    def change_norms(graph):
        for node in (x for x in graph.node if x.op_type == "LayerNormalization"):
            next(x for x in node.attribute if x.name == "epsilon").f = 1.0

    edit_graph(export, change_norms)
    with pytest.raises(MismatchError, match="outputs differ by"):
        prove(target, export)
    edit_graph(export, lambda graph: graph.node.pop(0))
    with pytest.raises(MismatchError, match="cannot run the export"):
        prove(target, export)


def test_batches_of_bare_ids_serve_for_a_proof(target, export):
    module = target.source.rebuilt(stored := target.read(export), torch.float32)
    ids = batch_of(target, TEXTS[:1])["input_ids"]
    assert stored.prove(lambda batch: module(batch).logits, [ids])


def test_the_exporters_notes_are_cleared_at_any_depth():
    proto = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["": 21, "own": 1]>
        outer (bool c, float[2] x) => (float[2] y) {
            y = If(c) <then_branch = a () => (float[2] p) { p = own.twice(x) },
                       else_branch = b () => (float[2] q) { q = Neg(x) }>
        }
        <domain: "own", opset_import: ["": 21]>
        twice (x) => (y) { y = Add(x, x) }"""
    )
    clean, branch = proto.SerializeToString(), proto.graph.node[0].attribute[0].g
    for part in (
        branch,
        branch.node[0],
        branch.output[0],
        *proto.functions,
        proto.functions[0].node[0],
    ):
        part.metadata_props.add(key="stack_trace", value="/home/someone/model.py")
        part.doc_string = "/home/someone/model.py"
    tidied = graphs._tidied(proto, {})
    assert b"someone" not in tidied.SerializeToString()
    assert tidied == graphs._tidied(onnx.load_from_string(clean), {})


def product(scheme, weight):
    """A graph of one product, and its weights."""
    qparams, form = scheme.fit(weight, None), scheme.activations
    inputs = form and InputQuantizer(form, 1 / 128 if form.static else None)
    encoded = Encoded(scheme.weights, scheme.nearest(weight, qparams), qparams, inputs)
    tensors = [onnx_layers.stored(f"w.{k}", x) for k, x in onnx_layers.to_arrays(encoded).items()]
    ends = [[onnx.helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, None)] for end in "xy"]
    nodes = onnx_layers.product("w", scheme, *weight.shape, ["x"], "y")
    return writer.as_file(onnx.helper.make_graph(nodes, "product", *ends, tensors)), encoded


def largest_product(name):
    return product(parse_scheme(name), torch.ones(32, 256))[0]


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("extent", ["g16-asym", "g32-sym", "g128-asym", "channel-sym"])
def test_the_search_rounds_inputs_as_onnxruntime_does(bits, extent):
    scheme, generator = parse_scheme(f"int{bits}-{extent}"), torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 256, generator=generator) for rows in (32, 5))
    x[:, 3] *= 50
    graph, encoded = product(scheme, weight)
    layer = Layer("w", "w", None, *weight.shape, parse_scheme("F32"))
    rounding = Onnx.reader.input_rounding(layer, scheme) or torch.clone
    ours = rounding(x) @ encoded.decode().T
    assert (OnnxSession(graph.SerializeToString())(x=x) - ours).norm() < 1e-3 * ours.norm()


@pytest.mark.parametrize("name", ["W8A8-static", "W8A8-batch", "W7A8", "W7A8-static"])
def test_an_integer_product_computes_what_we_simulate(name):
    """Weights of 8 bits are unsigned, since the kernel for signed ones saturates without VNNI."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(rows, 256, generator=generator) for rows in (32, 5))
    x[2] = 0
    graph, encoded = product(parse_scheme(name), weight)
    ours = encoded.inputs.apply(x) @ encoded.decode().T
    assert (OnnxSession(graph.SerializeToString())(x=x) - ours).norm() < 2e-3 * ours.norm()
    is_signed = graph.graph.initializer[0].data_type == onnx.TensorProto.INT8
    assert is_signed == name.startswith("W7")


@pytest.mark.slow
def test_no_product_saturates_on_a_processor_without_vnni(tmp_path):
    """Valgrind's processor has AVX2 and no more. Signed weights show that it would saturate."""
    if platform.machine() != "x86_64" or not shutil.which("valgrind"):
        pytest.skip("needs valgrind on x86-64")
    names = [
        *DEFAULTS,
        "W8A8-static",
        "W8A8-batch",
        "int8-g16-sym",
        "int8-g32-asym",
        "int8-g128-asym",
    ]
    products = {name: largest_product(name) for name in names}
    products["signed"] = largest_product("W8A8-static")
    sign_weights(products["signed"].graph)
    for name, proto in products.items():
        onnx.save(proto, tmp_path / f"{name}.onnx")
    np.save(tmp_path / "x.npy", np.ones((5, 256), np.float32))
    script = Path(__file__).with_name("support") / "scripts/integer_products.py"
    subprocess.run(["valgrind", "--tool=none", sys.executable, script, tmp_path], check=True)
    wrong = [name for name in products if abs(np.load(tmp_path / f"{name}.npy") - 256).max() > 5]
    assert wrong == ["signed"]
