"""We touch only the files that we wrote and that nobody has changed since."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support.tiers import quick, slow

import pipeline
from pipeline.allocate.limits import Limits
from pipeline.cli import profile
from pipeline.stages import publication
from pipeline.stages.store import Store
from pipeline.support import manifest
from pipeline.support.errors import GateError, UserError
from pipeline.support.files import digest


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in paths
        if not path.name.startswith(".bitbudget")
    }


def listed(folder):
    return {name.partition("/")[0] for name in contents(folder)}


@pytest.mark.parametrize(
    ("name", "override"),
    [
        ("plan.json", "stop_after=search"),
        ("metrics.json", "seed=0"),
        ("report.html/mine.txt", "seed=0"),
        ("frontier/00.json", "search.frontier=2"),
        ("frontier", "search.frontier=2"),
        ("statistics.json", "stop_after=calibrate"),
        ("model.gguf", "target=llamacpp"),
        ("model/config.json", "seed=0"),
    ],
)
def test_a_users_file_in_the_way_is_refused_before_any_work(project, tmp_path, name, override):
    project.store = tmp_path / "store"
    put(project.output, name)
    with pytest.raises(UserError, match=name.removesuffix("/mine.txt")):
        project.compress(override)
    assert contents(project.output) == {name: b"mine"}
    assert not list(project.store.glob("calibrate/*"))


@pytest.mark.slow
def test_reruns_keep_the_users_files_and_remove_our_stale_ones(project):
    project.compress("search.frontier=2")
    users = ("model/.git/HEAD", "model/adapter/config.json", "model/README.md", "frontier/notes")
    put(project.output, *users)
    finished = contents(project.output)
    project.compress("stop_after=sensitivity")
    assert contents(project.output) == finished

    project.compress("objective.bits=5")
    left = contents(project.output)
    assert left.keys() == finished.keys()
    assert left["model/model.safetensors"] != finished["model/model.safetensors"]
    assert {left[name] for name in users} == {b"mine"}


def models(folder):
    """And their cards."""
    return {k: v for k, v in contents(folder).items() if k.startswith(("model", "llama-"))}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("seed=0", ["objective.bits=5", "stop_after=search"]),
        ("seed=0", ["target=llamacpp"]),
        slow("target=llamacpp", ["target=native"]),
        slow("seed=0", ["objective.bits=[5,7]"]),
        slow("objective.bits=[5,7]", ["objective.bits=[4.5,6]"]),
        slow("objective.bits=[5,7]", ["objective.bits=6"]),
    ],
)
def test_an_earlier_model_of_another_name_stays(project, first, second):
    project.compress(first)
    earlier = models(project.output)
    project.compress(*second)
    assert any(name.endswith((".gguf", ".safetensors")) for name in earlier)
    assert earlier.items() <= models(project.output).items()


@pytest.mark.parametrize("sizes", quick(["5", "[5,7]"], "5"))
def test_a_result_past_its_limit_replaces_no_model(project, monkeypatch, sizes):
    project.compress(f"objective.bits={sizes}")
    earlier = contents(project.output)
    monkeypatch.setattr(Limits, "breaches", lambda *_: ["it is too far"])
    with pytest.raises(GateError, match="too far"):
        project.compress(f"objective.bits={sizes}", "quantize.rounding=nearest")
    left, failed = contents(project.output), contents(project.output / "failed")
    assert {k: v for k, v in left.items() if not k.startswith("failed/")} == earlier
    assert b"too far" in next(v for k, v in failed.items() if k.endswith("metrics.json"))
    assert any(name.endswith(".safetensors") for name in failed)


def test_a_result_whose_limit_was_not_checked_replaces_no_model(project):
    project.compress()
    earlier = contents(project.output)
    project.compress("objective.max_kl=0.05", "stop_after=quantize")
    assert earlier.items() <= contents(project.output).items()
    assert (project.output / "unchecked/model/model.safetensors").exists()
    project.compress("objective.bits=5", "stop_after=quantize")
    assert not listed(project.output) & {"metrics.json", "report.html"}  # of the model that went


@pytest.mark.parametrize(("name", "sizes"), [("LICENSE", "[5,7]"), ("model/LICENSE", "6")])
def test_a_users_licence_is_refused_before_any_work(project, tmp_path, name, sizes):
    project.compress("stop_after=sensitivity")
    project.model, project.store = shutil.copytree(project.model, tmp_path / "m"), tmp_path / "s"
    (project.model / "LICENSE").write_text("theirs")
    put(project.output, name)
    with pytest.raises(UserError, match="LICENSE"):
        project.compress(f"objective.bits={sizes}")
    assert not list(project.store.glob("calibrate/*"))


def test_what_a_run_reads_from_its_output_stays(project):
    project.compress("search.frontier=2", "stop_after=search")
    path, frontier = project.output / "plan.json", contents(project.output / "frontier")
    project.compress(f"search.plan={project.output / 'frontier/00.json'}", "stop_after=search")
    assert contents(project.output / "frontier") == frontier
    assert path.read_bytes() == frontier["00.json"]

    plan = project.read("plan.json")
    plan["layers"]["model.layers.0.mlp.up_proj"] = "int7-g16-sym"
    path.write_text(edited := json.dumps(plan))
    project.compress(f"search.plan={path}", "stop_after=quantize")
    assert project.read("model/bitbudget_plan.json") == plan
    assert contents(project.output / "frontier") == frontier
    with pytest.raises(UserError, match=r"changed since: plan\.json"):
        project.compress()
    assert path.read_text() == edited


def test_an_output_without_a_manifest_is_the_users(project):
    project.compress()
    (project.output / manifest.FILE).unlink()
    before = contents(project.output)
    with pytest.raises(UserError, match=r"not written by bitbudget.*model/config\.json"):
        project.compress("objective.bits=5")
    assert contents(project.output) == before


def test_a_plan_that_no_run_left_there_is_the_users(project):
    project.output.mkdir()
    shutil.copy(Path(__file__).parent / "samples/v1/plan.json", project.output)
    with pytest.raises(UserError, match=r"not written by bitbudget.*plan\.json"):
        project.compress()


def generation(number):
    names = (f"model/model-{number}.safetensors", "model/config.json", "plan.json", "metrics.json")
    return dict.fromkeys(names, str(number))


def test_a_stop_at_any_rename_leaves_no_false_metrics_and_the_next_run_recovers(
    tmp_path, monkeypatch
):
    real = Path.replace
    for stop in range(6):  # the manifest, four files and the manifest again
        renames = iter(range(100))

        def replace(source, target, stop=stop, renames=renames):
            if ".tmp" not in str(target.parent) and next(renames) == stop:
                raise KeyboardInterrupt
            return real(source, target)

        publication.publish(tmp_path, generation(1), [])
        with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
            patched.setattr(Path, "replace", replace)
            publication.publish(tmp_path, generation(2), [])
        if "metrics.json" in (left := contents(tmp_path)):
            assert len(set(left.values())) == 1
        publication.publish(tmp_path, generation(3), [])
        assert contents(tmp_path) == dict.fromkeys(generation(3), b"3")


def test_runs_that_share_an_output_take_turns(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: publication.publish(tmp_path, generation(n), []), range(8)))
    last = (tmp_path / "metrics.json").read_text()
    assert contents(tmp_path) == dict.fromkeys(generation(last), last.encode())


@pytest.mark.parametrize("groups", ['{"run": {"../thesis.txt": []}}', '{"run": 1}', "{"])
def test_a_damaged_manifest_is_refused(tmp_path, groups):
    header = '"format": "bitbudget-manifest", "version": 1'
    (tmp_path / manifest.FILE).write_text(f'{{{header}, "groups": {groups}}}')
    with pytest.raises(UserError, match="is damaged"):
        publication.publish(tmp_path, generation(1), [])


def test_a_result_is_saved_over_our_files_only(tmp_path):
    model, data = torch.nn.Sequential(torch.nn.Linear(64, 64)), [torch.ones(4, 64)]
    first, second = (pipeline.compress(model, data, bits=bits) for bits in (7, 9))
    put(tmp_path, "mine.safetensors", "other/config.json", "small/tokenizer.json")
    for name in ("a[1].safetensors", "small"):
        first.save(tmp_path / name)
        second.save(tmp_path / name)
    for name in ("a[1].safetensors", "small/native.safetensors"):
        assert (tmp_path / name).stat().st_size == second.metrics["bytes"] != first.metrics["bytes"]
    put(tmp_path, "small/bitbudget_plan.json")
    before = contents(tmp_path)
    for name in ("mine.safetensors", "other", "small"):
        with pytest.raises(UserError, match="not written by bitbudget"):
            first.save(tmp_path / name)
    assert contents(tmp_path) == before
    assert before["small/tokenizer.json"] == b"mine"


def test_a_hand_written_profile_is_not_measured_over(tmp_path):
    put(tmp_path, "hardware/here.yaml")
    with pytest.raises(UserError, match=r"here\.yaml"):
        profile.measure(tmp_path, "here", ["Q8_0"])


@pytest.mark.slow
def test_a_sweep_leaves_a_users_comparison_alone(project):
    put(project.output, "comparison.html")
    done = project.command("objective.bits=5,6", flags=["-m"])
    assert done.returncode == 2
    assert "2 of 2 jobs failed: job 0, job 1." in done.stderr
    assert contents(project.output) == {"comparison.html": b"mine"}


def test_pruning_a_store_in_the_users_folder_deletes_only_results(tmp_path):
    users = ("trained/run1/a", "inputs/2024/a", "trash/a", "leases/flat.lock", "leases/flat")
    put(tmp_path, *users, "digests/a")
    store = Store(tmp_path)
    ours = [tmp_path / kind / digest(1) for kind in ("trained", "inputs")]  # an earlier release's
    for result in ours:
        put(result, "a")
    ours.append(store.build("calibrate", {}, [], lambda path: put(path, "a")))
    del store
    assert [entry.path for entry in Store(tmp_path).prune(kinds=["inputs"])] == [ours[1]]
    prune = [sys.executable, "-m", "pipeline", "store", "prune", "--store", tmp_path]
    subprocess.run(prune, check=True)
    assert not any(result.exists() for result in ours)
    assert {(tmp_path / name).read_text() for name in users} == {"mine"}
