"""What a user does with tensors and models on a GPU. Each is held to its result on the CPU."""

import copy

import pytest
import torch
from support.compressors import every_variant, through
from support.networks import Mixed, mlp, noise
from support.packed import CORE, IDS, REST
from support.weights import normal, plain
from torch import nn

import pipeline
from pipeline.algorithms.rounding import encode
from pipeline.formats.registry import parse_scheme
from pipeline.gradients import analyze, benchmark, compressor
from pipeline.runtime.matrix import PackedMatrix

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.usefixtures("seeded"),
]


def assert_near(found, expected, tolerance):
    assert found.is_cuda
    assert (found.cpu() - expected).norm() <= tolerance * expected.norm()


@pytest.mark.parametrize("name", CORE + REST)
def test_packed_products(name):
    scheme = parse_scheme(name)
    cols = next(cols for cols in (130, 144, 96, 512) if scheme.fits(cols))
    matrix = PackedMatrix(encode(normal(0, 37, cols), scheme, plain(cols)), normal(1, 37))
    for tokens in (1, 7, 200):
        x = normal(2, tokens, cols)
        given = x.cuda()
        for int8, tolerance in ((True, 1e-2), (False, 1e-5)):
            assert_near(matrix.multiply(given, int8), matrix.multiply(x, False), tolerance)
        assert torch.equal(given.cpu(), x)


@pytest.mark.parametrize("target", ["native", "transformers", "llamacpp"])
def test_a_loaded_language_model_generates(project, target):
    project.compress(f"target={target}")
    model = pipeline.load(project.output, activations="float")
    expected = model(IDS).logits, model.generate(IDS, max_new_tokens=5)
    model.cuda()
    assert_near(model(IDS.cuda()).logits, expected[0], 1e-3)
    assert_near(model.lm_head.weight + 0, model.lm_head.matrix.decode(), 0)
    assert torch.equal(model.generate(IDS.cuda(), max_new_tokens=5).cpu(), expected[1])


@pytest.mark.parametrize("options", [{}, {"activations": "static", "bits": 9}])
def test_a_module_is_compressed_adjusted_and_loaded(tmp_path, options):
    model, data = Mixed().eval(), [torch.randint(50, (8, 3, 3)) for _ in range(10)]
    expected = pipeline.compress(model, data, **options)
    there = [batch.cuda() for batch in data]
    result = pipeline.compress(model.cuda(), there, **options)
    assert next(model.parameters()).is_cuda
    assert_near(result.model(there[0]), expected.model(data[0]), 2e-2)
    assert result.metrics["kl"] == pytest.approx(expected.metrics["kl"])
    pipeline.adjust(result, there)
    for packed in (True, False):
        loaded = pipeline.load(result.save(tmp_path / "small"), model=Mixed(), packed=packed)
        assert_near(loaded.cuda()(there[0]), expected.model(data[0]), 2e-2)


def test_training_under_rounding(tmp_path):
    data = [batch.cuda() for batch in noise(40)]
    student = pipeline.simulate(mlp().cuda(), "int2-channel-asym")
    losses = pipeline.distil(student, data, 150)
    assert sum(losses[-10:]) < 0.8 * sum(losses[:10])
    loaded = pipeline.load(pipeline.export(student).save(tmp_path / "t"), model=mlp(), packed=False)
    assert_near(student.eval()(data[0]), loaded(data[0].cpu()), 1e-4)
    x = normal(0, 8, 64)
    for scheme in ("int3-g16-asym", "IQ4_NL", "ternary", "fp8-channel"):
        rounded = pipeline.fake_quantize(x.cuda(), scheme)
        assert_near(rounded, pipeline.fake_quantize(x, scheme), 1e-5)


@pytest.mark.parametrize("method", ["maxabs", "minmax", "ema", "percentile", "entropy", "mse"])
def test_observers(method):
    model, x = mlp(), normal(0, 32, 64)
    scales = []
    for device in ("cpu", "cuda"):
        with pipeline.Calibrator(method).attach(model.to(device)) as calibrator:
            model(x.to(device))
        scales.append(calibrator.scales())
    assert scales[1] == pytest.approx(scales[0], rel=1e-2)
    observer = pipeline.Observer(method)
    observer.observe(x.cuda())
    restored = (observer.dequantize(observer.quantize(given)) for given in (x.cuda(), x))
    assert_near(*restored, 1e-3)


def test_the_bit_backend():
    network = nn.Sequential(pipeline.Sign(), nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU())
    trained, x = pipeline.export(pipeline.simulate(network, "binary")).model, normal(0, 4, 64)
    compiled = pipeline.Backend().compile(copy.deepcopy(trained).cuda())
    assert_near(compiled(x.cuda()), trained(x), 1e-4)


@every_variant
def test_compressors(name, options):
    here, there = (compressor(name, error_feedback=True, **options) for _ in range(2))
    for step in range(2):
        x = normal(step, 300, 400)
        assert_near(through(there, x.cuda()), through(here, x), 2e-2)
    assert there.compress(x.cuda()).nbytes == pytest.approx(here.compress(x).nbytes, rel=1e-3)


def test_analysis_of_gradients():
    x = normal(0, 100, 2) @ normal(1, 2, 100)
    assert analyze(x.cuda(), 0.01).compressor == analyze(x, 0.01).compressor
    assert benchmark(x.cuda()).bytes.tolist() == benchmark(x).bytes.tolist()
