"""A task and a target from outside the package. docs/architecture.md gives these steps."""

import pytest
import torch
from support import families

import pipeline
from pipeline.formats.registry import parse_scheme
from pipeline.models.tasks import TASKS, Regression
from pipeline.support.errors import UserError
from pipeline.support.files import read_json, write_json
from pipeline.support.tensorfiles import TYPES
from pipeline.targets.base import Target, TargetOptions
from pipeline.targets.registry import TARGETS
from pipeline.targets.stored import Stored

IDS = torch.arange(3, 378, 11)[None]


class FirstState(Regression):
    name = "first-state"
    divergence_name = "the first token's error"
    auto_class = "MODEL_MAPPING"
    hub_tag = "feature-extraction"

    def select(self, values, inputs, labels):
        return super().select(values[:, 0], {}, None)

    def figures(self, measured):
        return {"examples": len(measured.kl)}


class LooseOptions(TargetOptions):
    group: int = 32


class LooseFolder(Stored):
    """Each tensor is a file of bare bytes, which config.json describes."""

    def __init__(self, path):
        super().__init__(path)
        self.index = read_json(path / "config.json")["quantization_config"]

    def schemes(self):
        return self.index["layers"]

    def encoded(self, layer):
        scheme = parse_scheme(self.index["layers"][layer.name])
        return scheme.unpack(self._bytes(layer.name), layer.rows, layer.cols)

    def tensor(self, name):
        dtype, shape = self.index["others"][name]
        return self._bytes(name).view(TYPES[dtype]).view(shape)

    def _bytes(self, name):
        stored = bytearray((self.path / f"{name}.raw").read_bytes())
        return torch.frombuffer(stored, dtype=torch.uint8)


class Loose(Target):
    name = "loose"
    options_type = LooseOptions
    reader = LooseFolder
    snippet = "sh\nloose-run model"

    def prepare(self):
        self._require_task()

    def defaults(self):
        return [parse_scheme(f"int{bits}-g{self.options.group}-asym") for bits in (3, 5, 8)]

    def allows(self, layer, scheme):
        return scheme.fits(layer.cols) and not scheme.activations

    def fixed_bytes(self):
        return sum(self.source.tensor(name).nbytes for name in self.source.untouched)

    def overhead_bytes(self, layer, scheme):
        return 0

    def weight_files(self, path):
        return sorted(path.glob("*.raw"))

    def _write(self, path, schemes, encoder, tensors):
        source = self.source
        path.mkdir(exist_ok=True)
        stored = {x.name: schemes[x.name].pack(encoder(x)) for x in source.layers}
        for name, tensor in (stored | {name: tensors(name) for name in source.untouched}).items():
            tensor.view(torch.uint8).numpy().tofile(path / f"{name}.raw")
        layers = {name: scheme.name for name, scheme in schemes.items()}
        index = {"quant_method": self.name, "layers": layers, "others": self._untouched_slots()}
        settings = source.checkpoint.settings | {"quantization_config": index}
        write_json(path / "config.json", settings)
        source.checkpoint.copy_companions(path)


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(TASKS, FirstState.name, FirstState())
    monkeypatch.setitem(TARGETS, Loose.name, Loose)


@pytest.fixture
def encoder(tmp_path):
    return families.save(tmp_path / "source", "BertForSequenceClassification")


def assert_sizes(exports, everything, source):
    """Two sizes in the target's own group, each of which gives nearly the source's logits."""
    original, errors = families.stock(source)(IDS).logits, []
    for export, metrics, bits in zip(exports, everything, (6, 9), strict=True):
        assert bits - 1 < metrics["bits"] <= bits
        assert sum(file.stat().st_size for file in export.glob("*.raw")) == metrics["bytes"]
        rounded = set(LooseFolder(export).schemes().values()) - {"BF16"}
        assert {name.split("-")[1] for name in rounded} == {"g64"}
        logits = pipeline.load(export, packed=False)(IDS).logits
        errors.append((logits - original).norm() / original.norm())
    assert 0 < errors[1] < errors[0] < 0.3


def test_a_target_serves_the_command(project):
    options = ("target=loose", "target.group=64", "evaluate.uniform=false")
    project.compress(*options, "objective.bits=[6,9]")
    exports = sorted(path.parent for path in project.output.glob("*/config.json"))
    everything = [read_json(path) for path in sorted(project.output.rglob("metrics.json"))]
    assert_sizes(exports, everything, project.model)
    assert "loose-run" in (exports[0] / "README.md").read_text("utf-8")
    with pytest.raises(UserError, match=r"target\.grop.*takes target\.group"):
        project.open("target=loose", "target.grop=64")
    with pytest.raises(UserError, match=r"target\.group needs target=loose"):
        project.open("target=native", "target.group=64")


def test_a_target_serves_the_api(project, tmp_path):
    data, options = [IDS, IDS + 1, IDS + 2], {"target.group": 64}
    result = pipeline.compress(project.model, data, bits=[6, 9], target="loose", options=options)
    exports = [size.save(tmp_path / str(number)) for number, size in enumerate(result.sizes)]
    assert_sizes(exports, [size.metrics for size in result.sizes], project.model)


def test_a_task_serves_the_command(project, encoder):
    project.model = encoder
    options = ("target=native", "objective.bits=[8,10]", "search.trials=1", "data.report_samples=5")
    project.compress(*options, "model.task=first-state", "evaluate.uniform=false")
    everything = [read_json(path) for path in project.output.rglob("metrics.json")]
    described = [(own["task"], own["divergence"], own["examples"]) for own in everything]
    assert described == 2 * [("first-state", "the first token's error", 5)]
    assert all(0 < metrics["kl"] < 0.05 for metrics in everything)
    assert '"feature-extraction"' in min(project.output.glob("*/README.md")).read_text("utf-8")
    with pytest.raises(UserError, match=r"Unknown task 'first-stat'.*first-state"):
        project.open("target=native", "model.task=first-stat")


def test_a_task_serves_the_api(encoder):
    data = 3 * [{"input_ids": IDS}]
    result = pipeline.compress(encoder, data, bits=[8, 10], task="first-state")
    original = families.stock(encoder).bert(IDS).last_hidden_state[:, 0]
    assert len(result.sizes) == 2
    for size in result.sizes:
        error = size.model(IDS).last_hidden_state[:, 0] - original
        assert size.metrics["kl"] == pytest.approx(0.5 * error.square().mean().item(), rel=0.02)
