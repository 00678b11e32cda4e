"""`bitbudget init`: make a folder a DVC project that compresses a model."""

from pathlib import Path

from omegaconf import OmegaConf

from pipeline.cli.overrides import composed
from pipeline.stages.config import parse_config
from pipeline.support import manifest
from pipeline.support.errors import UserError
from pipeline.support.files import write_text
from pipeline.support.settings import CONF

STAGES = CONF / "stages.yaml"  # under its own name, DVC would run it where it lies
_IGNORED = (".bitbudget/", ".bitbudget-manifest.*")


def init(folder: Path, overrides: list[str]) -> None:
    """Paths in the `overrides` are written as given, so they start from that folder."""
    names_model = any(word.lstrip("+").startswith(("model=", "model.path=")) for word in overrides)
    params = composed(overrides if names_model else ["+model=llama", *overrides])
    parse_config(params, folder)
    texts = {"dvc.yaml": STAGES.read_text("utf-8"), "params.yaml": OmegaConf.to_yaml(params)}
    manifest.check_folder(folder)
    for name, text in texts.items():
        if (path := folder / name).exists() and not _holds(path, text):
            raise UserError(
                f"{path} exists, so nothing was written. DVC takes a pipeline in any subfolder: "
                "run `bitbudget init compress`."
            )
    for name, text in texts.items():
        write_text(folder / name, text)
    ignores = folder / ".gitignore"
    lines = ignores.read_bytes().splitlines() if ignores.exists() else []
    if lacking := [rule for rule in _IGNORED if rule.encode() not in lines]:
        with ignores.open("a", encoding="utf-8") as file:
            file.write("\n".join(["", *lacking, ""] if lines else [*lacking, ""]))
    in_dvc = any((place / ".dvc").is_dir() for place in (folder / "any").absolute().parents)
    steps = "dvc repro" if in_dvc else "git init, dvc init and dvc repro"
    print(f"Wrote dvc.yaml and params.yaml in {folder}. Edit params.yaml, and run {steps} there.")


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes().splitlines() == text.encode().splitlines()
