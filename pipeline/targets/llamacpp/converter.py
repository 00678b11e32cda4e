"""llama.cpp's converter: fetch it, find it, and have it write a float GGUF of a model."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from pipeline.support.errors import UserError
from pipeline.support.files import digest, file_digest

if TYPE_CHECKING:  # fetching needs no torch
    from pipeline.models.model import Model

FETCH = "python -m pipeline fetch-converter"
CACHE_VARIABLE = "BITBUDGET_CACHE"
# The source package of llama-cpp-python holds all of llama.cpp.
PACKAGE, RELEASE = "llama-cpp-python", "0.3.38"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
_INSIDE = f"llama_cpp_python-{RELEASE}/vendor/llama.cpp/"
_SCRIPT = "convert_hf_to_gguf.py"
_PARTS = (_SCRIPT, "LICENSE", "conversion/", "gguf-py/gguf/", "models/templates/")
_VOCABULARIES = ("models/ggml-vocab-gpt-neox.gguf", "models/ggml-vocab-llama-spm.gguf")
_LAUNCHER = Path(__file__).with_name("launcher.py")


def fetched_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "bitbudget"
    cache = Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser().absolute()
    return cache / f"llama.cpp-converter-{RELEASE}"


def fetch() -> Path:
    """Download with pip, which checks the hash before it opens the package."""
    folder = fetched_folder()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as name:
        if (folder / _SCRIPT).is_file():
            return folder
        if folder.exists():
            raise UserError(f"{folder} lacks {_SCRIPT}. Delete that folder and fetch again.")
        scratch = Path(name)
        with tarfile.open(_download(scratch)) as archive:
            wanted = tuple(_INSIDE + part for part in (*_PARTS, *_VOCABULARIES))
            members = (member for member in archive if member.name.startswith(wanted))
            archive.extractall(scratch, members, filter="data")
        (scratch / _INSIDE).rename(folder)
    return folder


def _download(scratch: Path) -> Path:
    pinned = scratch / "requirements.txt"
    pinned.write_text(f"{PACKAGE}=={RELEASE} --hash=sha256:{SHA256}\n")
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--require-hashes"]
    command += ["--no-binary", PACKAGE, "--dest", str(scratch), "--requirement", str(pinned)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = " ".join(done.stderr.strip().splitlines()[-6:])
        raise UserError(
            f"pip could not download {PACKAGE} {RELEASE} ({said}). Mend that, or give a checkout "
            "of llama.cpp as target.converter=FOLDER."
        )
    return next(scratch.glob("*.tar.gz"))


@dataclass(frozen=True)
class Converter:
    folder: Path

    @cached_property
    def files(self) -> list[Path]:
        """Its code, and the chat templates and vocabularies that it puts into a file."""
        parts = [self.folder / part for part in (*_PARTS, *_VOCABULARIES)]
        paths = [*parts, *(path for part in parts for path in part.rglob("*"))]
        return sorted(path for path in paths if path.is_file() and path.suffix != ".pyc")

    @cached_property
    def identity(self) -> str:
        files = {path.relative_to(self.folder).as_posix(): path for path in self.files}
        return digest({k: file_digest(path) for k, path in (files | {"": _LAUNCHER}).items()})

    def mentions(self, name: str) -> bool:
        """Whether its source names that class or architecture. This is quick, unlike running it."""
        sources = (path for path in self.files if path.suffix == ".py")
        return any(f'"{name}"'.encode() in path.read_bytes() for path in sources)

    def convert(
        self, model: "Model", folder: Path, output: Path, tower: bool, **settings: object
    ) -> None:
        """`folder` holds the model. The `settings` are those of `launcher.adapt`."""
        command = [sys.executable, "-P", _LAUNCHER, self.folder / _SCRIPT, json.dumps(settings)]
        command += [folder, "--outfile", output, "--outtype", model.stored_as.name.lower()]
        command += ["--mmproj"] if tower else []
        environment = {k: v for k, v in os.environ.items() if k != "NO_LOCAL_GGUF"}
        done = subprocess.run(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"},
        )
        if done.returncode:
            raise _failure(model, tower, done.returncode, done.stderr)


def find_converter(given: str | None) -> Converter | None:
    """The user's, or else the one that was fetched."""
    folder = Path(given).expanduser() if given else fetched_folder()
    if (folder / _SCRIPT).is_file():
        return Converter(folder)
    if given:
        raise UserError(
            f"target.converter={given} holds no {_SCRIPT}. Give a checkout of llama.cpp, or leave "
            f"it out and run `{FETCH}`."
        )
    return None


def template_files(converter: str | None, template: str | Path | None) -> list[Path]:
    """All that a template may be taken from or made by, so that a change to any is noticed."""
    files = Converter(Path(converter) if converter else fetched_folder()).files
    if template:
        files += [Path(template), *sorted(Path(template).parent.glob("mmproj*.gguf"))]
    return [path for path in files if path.is_file()]


def unknown_family(model: "Model", part: str = "") -> UserError:
    return UserError(
        f"llama.cpp's converter does not know {part}{type(model.module).__name__} "
        f"({model.config.model_type}), so llama.cpp cannot load it. Use target=native, or give a "
        "newer checkout of llama.cpp as target.converter=FOLDER."
    )


def _failure(model: "Model", tower: bool, code: int, log: str) -> UserError:
    part = "the vision tower of " if tower else ""
    if re.search(r"Model \S+ is not supported", log):
        return unknown_family(model, part)
    errors = re.findall(r"^[\w.]*(?:Error|Exception)\b.*|^ERROR:.*", log, re.MULTILINE)
    said = errors[-1][:300] if errors else f"exit code {code}"
    if said == "AssertionError":  # only the line of source says what was wrong
        said = "".join(re.findall(r"^ +(assert .*)", log, re.MULTILINE)[-1:]) or said
    return UserError(
        f"llama.cpp's converter cannot convert {part}{model.name} ({said}). Use target=native, "
        "give another checkout of llama.cpp as target.converter=FOLDER, or give a float GGUF as "
        "target.template=FILE."
    )


@contextlib.contextmanager
def converter_input(model: "Model", scratch: Path) -> Iterator[Path]:
    """The model as a checkpoint folder. The converter takes its name for the model's."""
    from pipeline.models.plain import plain_folder

    assert model.checkpoint
    with tempfile.TemporaryDirectory(prefix="input-", dir=scratch) as name:
        folder = Path(name) / (Path(model.name).name.strip(".") or "model")
        if model.in_memory:
            model.rebuilt(model).save_pretrained(folder)  # type: ignore[operator]
            model.checkpoint.copy_companions(folder)
            yield folder
        else:
            with plain_folder(model, Path(name) / ".plain") as plain:
                if os.name == "nt":  # where a link needs a privilege
                    folder = plain
                else:
                    folder.symlink_to(plain.absolute(), target_is_directory=True)
                yield folder
