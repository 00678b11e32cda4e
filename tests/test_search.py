"""Objectives, constraints, saved inputs and the studies."""

import json
import math
import threading
import time
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from optuna.distributions import FloatDistribution
from support import tiny

from pipeline.algorithms.sampling import sample_rows
from pipeline.allocate.hardware import Hardware
from pipeline.allocate.journals import Journal
from pipeline.allocate.limits import Limits
from pipeline.allocate.plan import Plan
from pipeline.allocate.problem import Problem
from pipeline.allocate.search import Search, corrections
from pipeline.allocate.study import Outcome, run_study
from pipeline.allocate.table import Table
from pipeline.engine import steps
from pipeline.engine.reference import Reference
from pipeline.formats.registry import parse_scheme
from pipeline.models.divergence import Divergence
from pipeline.support.errors import GateError, UserError
from pipeline.support.files import read_json


def table_of(project):
    return Table.load(project.stages("sensitivity")["sensitivity"] / steps.TABLE)


def plan_of(project, *overrides):
    return Plan.load(project.stages("search", *overrides)["search"] / steps.PLAN)


def summary_of(project, *overrides):
    return read_json(project.stages("search", *overrides)["search"] / steps.SUMMARY)


def planned(project, *overrides):
    layers = plan_of(project, *overrides).layers
    return layers, project.open(*overrides).target.file_bytes(layers)


def test_the_table_is_an_open_file_with_a_row_for_each_layer_and_scheme(project):
    project.compress("stop_after=sensitivity")
    frame = pd.read_parquet(project.output / "sensitivity.parquet")
    pd.testing.assert_frame_equal(Table.load(project.output / "sensitivity.parquet").frame, frame)
    rows = frame[frame.layer == "model.layers.0.mlp.down_proj"].set_index("scheme")
    assert (rows.parameters == 64 * 256).all()
    assert (rows.calls == 1).all()
    assert rows.bytes["int4-g64-asym"] == 64 * 128 + 64 * 4 * 2 + 64 * 4 // 2 + 16
    assert rows.predicted_kl["BF16"] == 0
    assert 3 < rows.predicted_kl["int4-g64-asym"] / rows.predicted_kl["int5-g64-asym"] < 6
    assert not (project.output / "model").exists()


def test_sampled_rows_estimate_the_whole_sum():
    generator = torch.Generator().manual_seed(0)
    stakes = torch.randn(5000, generator=generator).mul(2).exp()
    values = stakes * (0.5 + torch.rand(5000, generator=generator))
    rows, factors = sample_rows(stakes, 128)
    assert len(rows) <= 128
    assert float(values[rows] @ factors) == pytest.approx(float(values.sum()), rel=0.1)


def test_the_tightest_of_several_budgets_holds(project):
    source = (project.model / "model.safetensors").stat().st_size
    _, size = planned(project, "objective.bits=8", "objective.ratio=3", "objective.max_bytes=110kB")
    assert 0.99 * source / 3 < size <= source / 3


def test_a_uniform_plan_is_the_baseline_at_exactly_its_own_size(project):
    _, size = planned(project, "search.schemes=[int4-g64-asym]")
    assert summary_of(project, f"objective.max_bytes={size}")["uniform"] == "int4-g64-asym"
    assert summary_of(project, f"objective.max_bytes={size - 1}")["uniform"] != "int4-g64-asym"


def test_the_smallest_size_that_an_error_names_is_met(project):
    with pytest.raises(UserError, match="smallest possible file has") as caught:
        project.compress("objective.bits=1")
    smallest = int(str(caught.value).split("file has ")[1].split()[0].replace(",", ""))
    assert project.compress(f"objective.max_bytes={smallest}")["bytes"] <= smallest


def test_the_only_plan_is_allowed_at_exactly_its_own_size(project):
    only = ("search.schemes=[NVFP4A16]", "search.skip=[embed_tokens]")
    plan, size = planned(project, *only, "objective.bits=16")
    assert planned(project, *only, f"objective.max_bytes={size}") == (plan, size)
    with pytest.raises(UserError, match=f"smallest possible file has {size:,}"):
        planned(project, *only, f"objective.max_bytes={size - 1}")


def test_pins_and_skips_are_kept_and_counted(project):
    pins = "search.pins={lm_head:int8-g8-sym,layers.1.mlp.*:INT3-tensor-asym}"
    metrics = project.compress(pins, "search.skip=[layers.0.self_attn]", "objective.bits=6")
    layers = project.read("plan.json")["layers"]
    assert layers["model.embed_tokens"] == "int8-g8-sym"
    assert layers["model.layers.1.mlp.up_proj"] == "int3-tensor-asym"
    assert layers["model.layers.0.self_attn.o_proj"] == "BF16"
    assert metrics["bytes"] <= metrics["budget_bytes"]
    assert any("Skipped" in note for note in metrics["notes"])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.skip=[lm_haed]", "'lm_haed' matches no layer. Did you mean lm_head"),
        ("search.bits=[4,12]", "no 12-bit candidate"),
        ("search.schemes=[Q4_0]", "can store no layer"),
        ("search.pins={embed_tokens:int4-g32-asym}", "cannot be pinned"),
        ("objective.memory_mb=100", "expands the weights"),
        ("target.tensor_parallel=2", "needs target=vllm"),
        ("data.length=4096", "512 tokens at most"),
        ("memory.limit=100MB", "memory.limit allows"),
    ],
)
def test_impossible_wishes_are_refused_before_any_work(project, tmp_path, override, message):
    project.store = tmp_path / "store"
    with pytest.raises(UserError, match=message):
        project.compress(override)
    assert not (project.store / "calibrate").exists()


def test_candidate_widths_and_hardware_narrow_the_choice(project):
    layers, _ = planned(project, "search.bits=[3,8]")
    assert {scheme.bits for scheme in layers.values()} == {3, 8}
    layers, _ = planned(project, "target=llamacpp", "+hardware=phone")
    assert {s.name for s in layers.values()} <= {"Q4_1", "Q4_K", "IQ4_NL", "IQ4_XS", "Q8_0"}


def test_layers_above_the_threshold_keep_high_precision(project):
    figures = table_of(project).by_layer("sensitivity")
    third = sorted(figures.values())[-4]
    plain, _ = planned(project, "objective.bits=5")
    guarded, _ = planned(project, "objective.bits=5", f"search.protect_above={third}")
    above = [name for name, figure in figures.items() if figure > third]
    assert all(guarded[name].bits >= 8 for name in above)
    assert not all(plain[name].bits >= 8 for name in above)


def test_a_layer_that_never_ran_keeps_high_precision_and_is_reported(project):
    table, name = table_of(project), "model.layers.1.mlp.up_proj"
    table.frame.loc[table.frame.layer == name, ["calls", "predicted_kl"]] = 0
    problem = Problem(project.open().choices, table)
    assert problem.solve(problem.smallest)[name].bits == 8
    assert name in problem.notes[0]


@pytest.mark.slow
def test_a_quality_limit_gives_a_small_model_within_it(project):
    tight, loose = (project.compress(f"objective.max_kl={kl}") for kl in (0.001, 0.01))
    assert 0.0004 < tight["kl"] <= 0.001
    assert 0.004 < loose["kl"] <= 0.01
    assert loose["bytes"] < tight["bytes"]
    rise = project.compress("objective.max_perplexity_rise=0.03", "search.trials=1")
    assert rise["perplexity"] <= 1.03 * rise["original"]["perplexity"]
    assert rise["ratio"] > 2


def test_a_result_past_the_limit_is_written_marked_and_fails(project):
    with pytest.raises(GateError, match=r"above objective\.max_kl"):
        project.compress("objective.max_kl=0.0001", "objective.bits=5")
    metrics = project.read("metrics.json")
    assert not metrics["gate"]["passed"]
    assert metrics["bytes"] <= metrics["budget_bytes"]
    for name in ("report.html", "model/README.md"):
        assert "quality gate" in (project.output / name).read_text()


def test_a_blend_trades_size_and_yields_to_hard_limits(project):
    light, heavy = (planned(project, f"objective.cost_weight={w}")[1] for w in (0.01, 1))
    assert heavy < light
    assert (
        planned(project, "objective.cost_weight=0.01", f"objective.max_bytes={heavy}")[1] <= heavy
    )
    assert planned(project, "objective.cost_weight=1", "objective.max_kl=0.002")[1] > heavy


def test_a_blend_follows_latency_where_the_profile_has_it(project):
    base = ("target=llamacpp", "objective.cost_weight=0.2", "search.trials=1")
    by_size, _ = planned(project, *base)
    by_time, _ = planned(
        project, *base, "+hardware=laptop", "hardware.ns_per_weight={Q8_0:0.01,*:1}"
    )
    assert {scheme.name for scheme in by_time.values()} == {"Q8_0"}
    assert by_size["model.layers.1.mlp.up_proj"].bits < 8


def test_latency_counts_how_often_a_layer_runs(project):
    table, layer = project.open().model.layers[:2]
    device, scheme = Hardware(name="d", bandwidth_gb_s=2), parse_scheme("Q8_0")
    assert device.latency_ms(layer, scheme, 3) == pytest.approx(3 * 64 * 68 / 2e6)
    assert device.latency_ms(table, scheme, 2) == pytest.approx(384 * 68 / 2e6)  # as the head only


def test_every_trial_fits_and_the_choice_is_never_worse_than_the_knapsack(project):
    overrides = ("search.trials=4", "objective.bits=5.8", "search.stop_early=false")
    trials, limits = summary_of(project, *overrides)["trials"], project.open(*overrides).limits
    assert [t["label"] for t in trials] == ["knapsack", "uniform", "corrected", *["sampled"] * 3]
    assert all(trial["bytes"] <= limits.max_bytes for trial in trials)
    calibrated = project.calibrated(*overrides)
    reference = Reference.measure(
        calibrated.rounder.model, calibrated.rounder.placement, calibrated.batches.search
    )
    weights = calibrated.rounder.weights(plan_of(project, *overrides).layers)
    chosen = float(reference.compare(weights, "the chosen plan").kl.mean())
    assert chosen <= trials[0]["kl"] < trials[1]["kl"]


def test_trials_stop_where_errors_are_too_small_to_interact(project):
    trials = summary_of(project, "search.trials=4", "objective.bits=5.8")["trials"]
    assert [trial["label"] for trial in trials] == ["knapsack"]


@pytest.mark.slow
def test_a_default_run_rounds_each_layer_once(project, tmp_path):
    project.store = tmp_path / "store"
    overrides = ("search.trials=3", "objective.bits=5.8")
    predicted = project.compress(*overrides)["uniform"]
    rounded = [file.name.partition("@")[0] for file in project.store.glob("rounded/*/*@*")]
    assert len(rounded) == len(set(rounded)) > 10
    measured = project.compress(*overrides, "evaluate.uniform=true")["uniform"]
    assert predicted["predicted"] and "predicted" not in measured
    assert predicted["bytes"] == measured["bytes"]
    assert predicted["kl"] == pytest.approx(measured["kl"], rel=0.3)


@pytest.mark.parametrize(("excess", "count"), [(1.5, 1), (4, 5)])
def test_other_plans_are_tried_only_if_the_first_belies_its_prediction(
    project, tmp_path, excess, count
):
    problem, measured = Problem(project.open().choices, table_of(project)), []
    budget = problem.size(problem.narrowest(5))
    plain, zeros = problem.solve(budget), torch.zeros(4)

    def first_rows(plan):
        gaps = torch.tensor([0.6, 0.4, 0.6, 0.4]) * (plan != plain)
        return Divergence(
            excess * problem.predict(plain) * (1 + gaps), *[zeros] * 5, torch.arange(4)
        )

    def measure(plan):
        measured.append(plan)
        return first_rows(plan)

    scorer = SimpleNamespace(prepare=lambda *plans: None, first_rows=first_rows, measure=measure)
    scorer.attribute = lambda plan: dict.fromkeys(plan, 1.0)
    search = Search(problem, scorer, 3, 0, lambda *key: Journal(tmp_path / "study.log"), True)
    plan, trials = search.choose(Limits({"the budget": budget}), None)
    assert (plan, len(trials), bool(measured)) == (plain, count, count > 1)


def test_a_uniform_plan_that_measures_better_by_a_hair_is_taken(project, tmp_path):
    problem = Problem(project.open().choices, table_of(project))
    budget = problem.size(problem.narrowest(5))
    uniform = problem.uniform(budget)[1]

    def measure(plan):
        kl, zeros = torch.tensor([0.0, 1, 0, 1]), torch.zeros(4)
        kl = 0.99 * kl.flip(0) if plan == uniform else kl
        return Divergence(kl, zeros, zeros, zeros, zeros, zeros, torch.arange(4))

    scorer = SimpleNamespace(prepare=lambda *plans: None, first_rows=measure, measure=measure)
    scorer.attribute = lambda plan: dict.fromkeys(plan, 1.0)
    search = Search(problem, scorer, 1, 0, lambda *key: Journal(tmp_path / "study.log"))
    assert (
        search.choose(Limits({"the budget": budget}), None)[0] == uniform != problem.solve(budget)
    )


def test_the_study_mends_a_table_that_is_wrong_about_one_kind(project, tmp_path):
    table = table_of(project)
    table.frame.loc[table.frame.kind == "mlp.down_proj", "predicted_kl"] /= 20
    table.save(tmp_path / "wrong.parquet")
    overrides = (f"sensitivity.table={tmp_path / 'wrong.parquet'}", "search.trials=1")
    knapsack, _, corrected = summary_of(project, *overrides)["trials"]
    assert corrected["chosen"]
    assert corrected["kl"] < 0.8 * knapsack["kl"]


def test_corrections_of_a_right_table_are_one(project):
    layers = project.open().model.layers
    figures = {layer.name: 1.0 + i for i, layer in enumerate(layers)}
    assert list(corrections(layers, figures, figures).values()) == pytest.approx([1] * len(layers))


@pytest.mark.slow
def test_any_point_of_the_frontier_can_be_exported(project):
    project.compress("search.frontier=5", "stop_after=search")
    points = summary_of(project, "search.frontier=5")["frontier"]
    assert len(points) >= 4
    assert [p["bytes"] for p in points] == sorted(p["bytes"] for p in points)
    assert [p["kl"] for p in points] == sorted((p["kl"] for p in points), reverse=True)
    metrics = project.compress(f"search.plan={project.output / points[-2]['plan']}")
    assert metrics["bytes"] == points[-2]["bytes"]
    assert abs(math.log(metrics["kl"] / points[-2]["kl"])) < 0.5


def test_a_saved_table_is_searched_elsewhere_without_calibrating(project, tmp_path):
    project.compress("stop_after=search")
    first = project.read("plan.json")
    project.store = tmp_path / "another machine"
    project.compress(
        f"sensitivity.table={project.output / 'sensitivity.parquet'}", "stop_after=search"
    )
    assert project.read("plan.json") == first
    assert not (project.store / "calibrate").exists()


def test_an_edited_plan_is_applied_however_it_was_saved(project, tmp_path):
    project.compress("stop_after=search")
    plan, path = project.read("plan.json"), tmp_path / "edited.json"
    plan["layers"]["model.layers.0.mlp.up_proj"] = "INT7-G16-SYM"
    path.write_bytes(json.dumps(plan, indent=1).replace("\n", "\r\n").encode("utf-16"))
    project.compress(f"search.plan={path}")
    assert Plan.load(project.output / "model/bitbudget_plan.json") == Plan.load(path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["layers"].pop("model.embed_tokens"), "no scheme for model.embed_tokens"),
        (lambda plan: plan["layers"].update({"model.embed": "BF16"}), "which is no layer"),
        (lambda plan: plan["layers"].update({"model.embed_tokens": "Q8_0"}), "cannot be pinned"),
        (lambda plan: plan["layers"].update({"model.embed_tokens": 8}), "not a whole plan"),
        (lambda plan: plan.update(version=3), "Upgrade bitbudget"),
        (lambda plan: plan.pop("format"), "not a bitbudget-plan"),
    ],
)
def test_a_bad_plan_is_refused(project, tmp_path, edit, message):
    plan = plan_of(project).to_json()
    edit(plan)
    (tmp_path / "bad.json").write_text(json.dumps(plan))
    with pytest.raises(UserError, match=message):
        project.compress(f"search.plan={tmp_path / 'bad.json'}")


@pytest.mark.parametrize(
    ("key", "file"), [("search.plan", "plan.json"), ("sensitivity.table", "sensitivity.parquet")]
)
def test_a_file_for_another_model_is_refused(project, tmp_path, key, file):
    project.compress("stop_after=search")
    project.model = tiny.save_model(tmp_path / "other", seed=1)
    with pytest.raises(UserError, match="another model"):
        project.compress(f"{key}={project.output / file}")
    with pytest.raises(UserError):
        project.compress(f"{key}={project.text}")


def study(path, evaluate):
    space = {"x": FloatDistribution(-1, 1)}
    return run_study(Journal(path), 1, space, [{"x": 0.5}], 8, 0, evaluate)


def test_a_broken_study_resumes_to_the_same_trials(tmp_path):
    def square(slot, point, earlier):
        return Outcome([point["x"] ** 2])

    def dies(slot, point, earlier):
        if slot == 4:
            raise KeyboardInterrupt
        return square(slot, point, earlier)

    def must_be_new(slot, point, earlier):
        assert slot >= 4
        return square(slot, point, earlier)

    with pytest.raises(KeyboardInterrupt):
        study(tmp_path / "broken.log", dies)
    with (tmp_path / "broken.log").open("a") as journal:
        journal.write('{"op_code": 4, "half a li')
    resumed, whole = (
        study(tmp_path / "broken.log", must_be_new),
        study(tmp_path / "whole.log", square),
    )
    assert [trial.params for trial in resumed] == [trial.params for trial in whole]


def test_workers_share_a_study_and_no_trial_is_lost_or_doubled(tmp_path):
    done, results = [], []

    def slow(slot, point, earlier):
        time.sleep(0.1)
        done.append((slot, threading.get_ident()))
        return Outcome([point["x"] ** 2])

    workers = [
        threading.Thread(target=lambda: results.append(study(tmp_path / "s.log", slow)))
        for _ in range(4)
    ]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    assert sorted(slot for slot, _ in done) == list(range(8))
    assert len({worker for _, worker in done}) > 1
    assert [len(trials) for trials in results] == [8] * 4


def test_a_tight_budget_is_corrected_by_a_probe_of_its_own_size(project, tmp_path):
    """One layer loses twenty times what was predicted, but only below four bits."""
    problem = Problem(project.open().choices, table_of(project))
    budget = (3 * problem.smallest + problem.size(problem.narrowest(4))) // 4
    plain = problem.solve(budget)
    narrow = [name for name, scheme in plain.items() if scheme.bits < 4]
    fragile = max(narrow, key=lambda name: problem.predict({name: plain[name]}))

    def shares(plan):
        factor = 20 if plan[fragile].bits < 4 else 1
        return {n: problem.predict({n: s}, {fragile: factor}) for n, s in plan.items()}

    def measure(plan):
        kl, zeros = torch.full((4,), sum(shares(plan).values())), torch.zeros(4)
        return Divergence(kl, zeros, zeros, zeros, zeros, zeros, torch.arange(4))

    scorer = SimpleNamespace(
        prepare=lambda *plans: None, first_rows=measure, measure=measure, attribute=shares
    )
    search = Search(problem, scorer, 1, 0, lambda *key: Journal(tmp_path / "study.log"))
    chosen, _ = search.choose(Limits({"the budget": budget}), None)
    assert chosen[fragile].bits > plain[fragile].bits
    assert problem.size(chosen) <= budget
