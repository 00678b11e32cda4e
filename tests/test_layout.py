"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

ROOT = Path(__file__).parent.parent
COMMANDS = {"__main__", "config", "overrides", "profile", "store", "stages", "gradients.__main__"}
BASICS = {"console", "errors", "files", "memory", "sizes", "tensorfiles", "resume"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def allowed(owner, imported):
    library, part = imported[0], imported[1] if imported[0] == "pipeline" else None
    commands = owner[0] in COMMANDS or ".".join(owner) in COMMANDS
    if library in ("hydra", "omegaconf") or part in COMMANDS:
        return commands
    if library in ("mlflow", "ray"):
        return owner[0] == {"mlflow": "report", "ray": "stages"}[library]
    if part and owner[0] in ("formats", *BASICS):
        return part in (owner[0], *BASICS)
    return library != "experiments"


def test_imports_point_one_way():
    wrong = [
        f"{path.relative_to(ROOT)}: {'.'.join(imported)}"
        for path in (ROOT / "pipeline").rglob("*.py")
        for imported in imports(path)
        if not allowed(path.relative_to(ROOT).with_suffix("").parts[1:], imported)
    ]
    assert wrong == []
    assert not allowed(("formats", "schemes"), ["pipeline", "models"])


def test_kernels_know_nothing_of_the_pipeline():
    used = {imported[0] for path in (ROOT / "kernels").rglob("*.py") for imported in imports(path)}
    assert "numba" in used
    assert not used & {"pipeline", "transformers"}
    assert not (ROOT / "kernels/__init__.py").exists()
