"""Learning end to end: its steps, its text, its budget, and where it runs."""

import json
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
from mlflow import MlflowClient
from support import families, tiny
from support.tiers import slow

from pipeline import gradients
from pipeline.algorithms.learning import STATE_BYTES, Learner, whitened
from pipeline.algorithms.refiners import REFINERS
from pipeline.algorithms.rounding import encode, plain_feedback
from pipeline.data.conversations import turns
from pipeline.engine import file_data, learning, own_text, quantize, refine, replicas, training
from pipeline.engine.reference import Reference
from pipeline.engine.splits import batches_digest, count_tokens
from pipeline.engine.student import Student
from pipeline.formats.registry import parse_scheme
from pipeline.support.placement import CPU, Placement

pytestmark = pytest.mark.usefixtures("seeded")
NARROW = ("search.schemes=[int2-g32-asym]", "objective.bits=8", "evaluate.uniform=false")
OWN_DATA = (*NARROW, "quantize.train_data_share=1")  # the model then writes no text


def learner_of(name):
    return Learner(encode(torch.randn(8, 256), parse_scheme(name), plain_feedback(torch.eye(256))))


@pytest.mark.parametrize(
    "name", ["Q4_K", "Q4_1", slow("IQ2_XS"), "int3-g32-asym", "int8-tensor-sym"]
)
def test_the_gradient_of_scales_is_that_of_the_decoded_matrix(name):
    learner, direction = learner_of(name), torch.randn(8, 256)
    learner(direction).backward()
    # A matrix is linear in its floating-point qparams together, so their gains' gradients add up.
    total = sum(gains.grad.sum() for gains in learner.log_gains.values())
    expected = (learner.encoded().decode() * direction).sum()
    torch.testing.assert_close(total, expected, rtol=1e-3, atol=1e-2)


@pytest.mark.parametrize("name", ["Q4_0", "Q3_K", "IQ4_NL", "int3-g32-asym", "nvfp4-g16"])
def test_codes_follow_a_steady_gradient_and_not_noise(name):
    def change(gradient):
        learner = learner_of(name)
        before = learner.encoded().decode()
        for _ in range(30):
            learner(gradient()).backward()
            learner.move_codes(0.03)
        encoded, scheme = learner.encoded(), learner.scheme
        assert torch.equal(scheme.unpack(scheme.pack(encoded), 8, 256).decode(), encoded.decode())
        return encoded.decode() - before

    signs = torch.randn(8, 256).sign()
    steady = change(signs.clone) * signs
    assert (steady <= 0).all()
    assert (steady < 0).float().mean() > 0.7  # the others are at an end of their range
    assert (change(partial(torch.randn, 8, 256)) != 0).float().mean() < 0.01


def test_a_whitened_gradient_has_one_size_in_every_row_and_column():
    sizes = torch.linspace(1, 3, 200)
    found = whitened(1e-6 * torch.randn(200, 200) * sizes * sizes[:, None]).square()
    assert all(0.4 < side.min() < side.max() < 1.4 for side in (found.mean(0), found.mean(1)))
    assert not whitened(torch.zeros(4, 4)).any()


def test_the_pipeline_trains_under_its_plan(project):
    plain = project.compress(*NARROW, "data.samples=64")
    trained = project.compress(*OWN_DATA, "data.samples=64", "quantize.train_tokens=10k")
    assert trained["bytes"] == plain["bytes"]
    assert trained["kl"] < 0.95 * plain["kl"]
    client = MlflowClient(f"sqlite:///{project.store}/mlflow.db")
    run = client.search_runs([client.get_experiment_by_name("bitbudget").experiment_id])[0]
    curve = client.get_metric_history(run.info.run_id, "learning/kl")
    assert 8000 < max(point.step for point in curve) < 10_000
    assert len(curve) > 8
    assert all(0.3 * plain["kl"] < point.value < 3 * plain["kl"] for point in curve)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        slow("llama", "IQ2_XS"),
        slow("qwen3_moe", "Q4_1"),
        slow("gemma4_text", "int3-g16-asym"),
        slow("ResNetForImageClassification", "int3-channel-asym"),
    ],
)
def test_learning_serves_every_kind_of_model_and_format(project, tmp_path, family, scheme):
    wide = {"hidden_size": 256, "intermediate_size": 256} if scheme == "IQ2_XS" else {}
    project.model = families.save(tmp_path / "source", family, **wide)
    settings = [
        "target=native",
        f"search.schemes=[{scheme}]",
        "objective.bits=16",
        "evaluate.uniform=false",
        "quantize.train_data_share=1",
    ]
    settings += [
        "data.samples=64",
        "data.report_samples=32",
        "data.path=null" if "Image" in family else "data.gradient_samples=64",
    ]
    plain, learnt = (project.compress(*settings, f"quantize.train_steps={n}") for n in (0, 24))
    assert learnt["bytes"] == plain["bytes"]
    assert learnt["kl"] < 0.995 * plain["kl"]


def test_learning_that_makes_things_worse_is_left_out(project):
    plain = project.compress(*NARROW)
    wild = project.compress(*OWN_DATA, "quantize.train_steps=3", "quantize.train_rate=1000")
    assert wild["sha256"] == plain["sha256"]
    assert any("Learning took" in note and "left out" in note for note in wild["notes"])


def test_a_correction_that_makes_things_worse_is_left_out(project, monkeypatch):
    def harmful(block, rounded):
        last = rounded[block.last_layer]
        return {block.last_layer: replace(last, codes=last.codes.flip(0))}

    monkeypatch.setitem(REFINERS, "correction", harmful)
    plain, wild = (
        project.compress(*NARROW, "seed=5", f"quantize.correction={x}") for x in (False, True)
    )
    assert wild["sha256"] == plain["sha256"]
    assert any("correction took" in note and "left out" in note for note in wild["notes"])


@pytest.fixture
def start(project):
    """A rounded model, a way to learn for some batches, and a way to measure."""
    calibrated = project.calibrated(*NARROW)
    rounder, fit = calibrated.rounder, calibrated.batches.fit
    rounded = rounder.weights({x.name: parse_scheme("int2-g32-asym") for x in rounder.model.layers})
    reference = Reference.measure(rounder.model, Placement(), fit)

    def learn(cache, placement=None, **changes):
        asked = learning.Learning(learning.Budget(batches=8), lambda _: fit[0], 1.0, 10**9)
        names = ["model.norm.weight"]
        return learning.learn(
            rounded, placement or Placement(), names, replace(asked, **changes), cache
        )

    return rounded, learn, lambda weights: float(reference.compare(weights, "").kl.mean())


def tensors(learnt):
    return [
        *learnt.vectors.values(),
        *(learnt.encoded(x).decode() for x in learnt.rounded.model.layers),
    ]


@pytest.mark.parametrize("room_bytes", [slow(10**9), 0])
def test_interrupted_learning_resumes_to_the_same_weights(start, monkeypatch, room_bytes):
    def dying(*arguments, real=Student.learn):
        steps.append(None)
        if len(steps) == 5:
            raise KeyboardInterrupt
        return real(*arguments)

    learn, cache, steps = partial(start[1], room_bytes=room_bytes), {}, []
    unbroken = learn({})
    monkeypatch.setattr(learning, "_SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(Student, "learn", dying)
    with pytest.raises(KeyboardInterrupt):
        learn(cache)
    resumed = learn(cache)
    torch.testing.assert_close(tensors(resumed), tensors(unbroken), atol=0, rtol=0)
    assert (len(steps), resumed.curve) == (8 + 1, unbroken.curve)


def test_blocks_learn_in_turn_where_their_state_does_not_fit(start):
    rounded, learn, kl = start
    room = STATE_BYTES * sum(layer.parameters for layer in rounded.model.blocks[0].layers)
    assert list(map(len, learning.windows_of(rounded, room))) == [7, 7, 1]
    learnt = learn({}, room_bytes=room, budget=learning.Budget(batches=12))
    assert kl(learnt) < kl(rounded)
    for layer in rounded.model.layers:
        assert not torch.equal(learnt.encoded(layer).decode(), rounded.encoded(layer).decode())


def test_a_time_limit_ends_learning(start, monkeypatch):
    def step(*arguments):
        now[0] += 60
        return 1.0

    now = [0.0]
    monkeypatch.setattr(learning, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(Student, "learn", step)
    assert len(start[1]({}, budget=learning.Budget(tokens=10**9, minutes=3)).curve) == 3


@pytest.mark.parametrize("ratio", [None, slow(8)])
def test_replicas_stay_alike_under_ddp(start, monkeypatch, ratio):
    def recorded(students, hook):
        made.extend(students)
        return replicas.Replicas(students, hook)

    def hook(ddp):
        states.append(gradients.attach(ddp, ratio=ratio))

    (rounded, learn, kl), made, states = start, [], []
    batches = [{"input_ids": torch.randint(3, 378, (4, 48))} for _ in range(8)]
    monkeypatch.setattr(learning, "Replicas", recorded)
    learnt = learn(
        {}, Placement(other_devices=(CPU,)), text=batches.__getitem__, hook=ratio and hook
    )
    torch.testing.assert_close(made[0].state(), made[1].state(), atol=0, rtol=0)
    assert len(learnt.curve) == 4
    assert kl(learnt) < kl(rounded)
    assert [state.statistics.summary()["ratio"] > 4 for state in states] == [True] * 2 * bool(ratio)


@pytest.mark.slow
def test_a_model_that_bf16_moves_too_far_learns_in_fp32(project, monkeypatch):
    def learn(rounded, placement, *others):
        precisions.append(placement.precision)
        return learning.Learnt(rounded, {})

    precisions, settings = [], (*OWN_DATA, "quantize.train_steps=1", "calibrate.precision=bf16")
    monkeypatch.setattr(quantize, "learn", learn)
    project.stages("quantize", *settings)
    project.stages("quantize", *settings, "search.schemes=[int8-g32-asym]", "objective.bits=16")
    assert precisions == ["bf16", "fp32"]


def test_the_fit_split_has_its_share_of_the_text_and_the_rest_is_kept(project, monkeypatch):
    def text(*overrides):
        job = project.open("quantize.train_steps=8", *overrides)
        return [*map(training.learning_of(job, calibrated.original, fit).text, range(8))]

    monkeypatch.setattr(own_text, "_CONVERSATION_TOKENS", 96)
    calibrated = project.calibrated()
    fit = calibrated.batches.fit
    batches = text("quantize.train_data_share=0.25")
    assert [batch is fit[0] for batch in batches] == [True, False, False, False] * 2
    rows = torch.cat([batch["input_ids"] for batch in batches if batch is not fit[0]])
    assert rows.shape == (36, 96)
    assert len(rows.unique(dim=0)) > 8
    monkeypatch.delattr(own_text, "write_rows")
    torch.testing.assert_close(text("quantize.train_data_share=0.25"), batches)


@pytest.mark.parametrize("logged", [False, slow(True)])
def test_written_rows_join_both_passes_of_calibration(project, tmp_path, logged):
    if logged:
        roles, texts = ("user", "assistant"), tiny.text().splitlines()
        turns = [{"role": roles[n % 2], "content": text} for n, text in enumerate(texts)]
        lines = [json.dumps({"messages": turns[n : n + 2]}) for n in range(0, len(turns), 2)]
        (path := tmp_path / "chats.jsonl").write_text("\n".join(lines))
        project.text = path
    plain, more = (project.calibrated(f"data.written_samples={n}") for n in (0, 6))
    added = sum(map(count_tokens, more.batches.fit)) - sum(map(count_tokens, plain.batches.fit))
    assert added == 6 * project.open().options.data.length
    name = more.original.layers[1].name
    before, after = (own.rounder.calibration.statistics[name]["tokens"] for own in (plain, more))
    assert 0.95 * added < after - before <= added
    assert batches_digest(more.batches.given) == batches_digest(plain.batches.fit)
    assert batches_digest(more.batches.search) == batches_digest(plain.batches.search)
    assert more.rounder.weights({x.name: parse_scheme("Q8_0") for x in more.original.layers})


def test_auto_writes_the_rows_that_the_correction_can_use_and_hold(project, monkeypatch):
    job = ("data.written_samples=auto", "data.length=64", "dry_run=true")
    assert project.open(*job).work.gradient == 256 * 256  # for each of the widest layer's columns
    monkeypatch.setattr(file_data, "refined_tokens", lambda model: 4096)
    assert project.open(*job).work.gradient == 4096


@pytest.mark.slow
def test_a_refiner_gets_no_more_tokens_than_it_can_hold(project, monkeypatch):
    job = (*NARROW, "data.samples=48", "data.gradient_samples=48")
    plain = project.compress(*job)
    monkeypatch.setattr(refine, "refined_tokens", lambda model: 2048)
    corrected = project.compress(*job, "quantize.correction=true")
    assert "The correction held 2 of 3 batches." in corrected["notes"]
    assert corrected["kl"] < plain["kl"]


TEMPLATES = {
    "any role": tiny.TEMPLATE + "<s>assistant: ",
    "two roles": (
        "{% for m in messages %}{% if m.role not in ('user', 'assistant') %}"
        "{{ raise_exception('no') }}{% endif %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "<s>assistant: "
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_conversations_go_on_in_the_models_own_template(name):
    tokenizer = tiny.byte_level_tokenizer()
    tokenizer.chat_template = TEMPLATES[name]
    texts = [tokenizer.decode(ids) for ids in islice(turns(tokenizer, [1], 0), 300)]
    # Each follows the model's own stop, so none opens with another.
    assert all(text.startswith("<s>") and text.endswith("</s><s>assistant: ") for text in texts)
    assert all("@@" not in text for text in texts)
    whole, has_roles = "".join(texts), name == "any role"
    for words in (
        "patient tutor",
        "run_sql",
        "Solve",
        "Python",
        "auf Deutsch",
        "Sum that up",
        '"ok"',
    ):
        assert words in whole
    assert ("<s>system: " in whole, "<s>tool: " in whole) == (has_roles, has_roles)
