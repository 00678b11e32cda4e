"""What the import contracts in pyproject.toml cannot check."""

import ast
import importlib.metadata
import re
import sys
import tomllib
from collections import Counter
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import pipeline
from pipeline.models.tasks import CLASSIFIERS, TASKS

ROOT = Path(__file__).parent.parent
# The distributions of modules that an extra brings, and so may not be installed.
OPTIONAL = {"lm_eval": ["lm-eval"], "ray": ["ray"]}


def imported_libraries(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    needs = project["dependencies"]
    for name, extra in project["optional-dependencies"].items():
        if name not in ("test", "lint"):
            needs += extra
    declared = {canonicalize_name(Requirement(need).name) for need in needs}
    sources = [*ROOT.glob("pipeline/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    libraries = {library for path in sources for library in imported_libraries(path)}
    libraries -= {"pipeline", "bitkernels", *sys.stdlib_module_names}
    assert {"numba", "torch"} <= libraries
    distributions = importlib.metadata.packages_distributions() | OPTIONAL
    undeclared = [
        library
        for library in libraries
        if declared.isdisjoint(map(canonicalize_name, distributions[library]))
    ]
    assert undeclared == []


def test_the_kernels_folder_is_no_package():
    """transformers imports a package named `kernels`."""
    assert not (ROOT / "kernels/__init__.py").exists()


def test_every_public_name_can_be_imported():
    for name in dir(pipeline):
        assert getattr(pipeline, name)


def test_the_checkout_has_the_stages_that_init_writes():
    assert (ROOT / "dvc.yaml").read_bytes() == (ROOT / "conf/stages.yaml").read_bytes()


def test_the_package_holds_no_file_that_dvc_would_run():
    """DVC reads every dvc.yaml below a project's root, and the package may lie there."""
    folders = ("conf", "pipeline", "kernels")
    assert [path for folder in folders for path in (ROOT / folder).rglob("dvc.yaml")] == []


def test_tests_share_helpers_through_the_support_package_alone():
    beside = {path.stem for path in ROOT.glob("tests/*.py")} | {"tests"}
    assert {"conftest", "test_layout"} <= beside
    imports = [
        (path.name, library)
        for path in ROOT.glob("tests/**/*.py")
        for library in imported_libraries(path)
        if library in beside
    ]
    assert imports == []


def test_no_two_classes_share_a_name():
    counts = Counter(
        node.name
        for path in ROOT.glob("pipeline/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.ClassDef)
    )
    assert "Task" in counts
    assert [name for name, count in counts.items() if count > 1] == []


def compares_a_task(node):
    """Whether a task's name is an operand. `problem_type` is transformers' own, and no task."""
    is_affix = isinstance(node, ast.Call) and getattr(node.func, "attr", "").endswith("swith")
    if not (is_affix or isinstance(node, ast.Compare | ast.MatchValue)):
        return False
    text, names = ast.unparse(node), "|".join([*TASKS, *CLASSIFIERS])
    pattern = rf"'-?({names})-?'|(task|data)\.(reported_)?name\b"
    return bool(re.search(pattern, text)) and "problem_type" not in text


def test_nothing_compares_the_name_of_a_task():
    for bad in ("a == 'seq2seq'", "a.task.name in b", "a.endswith('-classification')"):
        assert compares_a_task(ast.parse(bad).body[0].value)
    found = [
        f"{path.name}:{node.lineno}"
        for path in ROOT.glob("pipeline/**/*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if compares_a_task(node)
    ]
    for path in ROOT.glob("pipeline/**/*.j2"):
        found += re.findall(r"task(?:\.name)? (?:[=!]=|in [(\[]).*", path.read_text("utf-8"))
    assert found == []
