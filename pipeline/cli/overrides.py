"""The command line: checked and tidied before Hydra reads it, and written out again."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipeline.engine.options import defaults
from pipeline.stages.config import PATH_KEYS, Config, choices, parse_config
from pipeline.support.console import shell_command
from pipeline.support.errors import UserError, suggestion
from pipeline.support.settings import CONF, keys, unknown_key

_ADDED_GROUPS = ("model", "data", "hardware", "experiment")  # absent from the defaults list
_OWN_FOLDER = ("-cd", "--config-dir", "hydra.searchpath")  # each adds choices to the groups
_OPEN_MAPS = ("target.", "search.pins.", "hardware.ns_per_weight.")
_TARGET_ALIASES = {  # the format that a target writes, or another name for its runtime
    **dict.fromkeys(("gguf", "llama.cpp", "llama-cpp", "llama_cpp", "ollama"), "llamacpp"),
    **dict.fromkeys(("hf", "huggingface", "compressed-tensors"), "transformers"),
    **dict.fromkeys(("mlx-lm", "mlx_lm"), "mlx"),
    "onnxruntime": "onnx",
}
_OTHER_CHOICES = {
    "model": " Any other model goes in model.path=NAME_OR_FOLDER.",
    "data": " Your own data goes in data.path=FILE_OR_FOLDER.",
}
_LOCAL_KEYS = (
    "output",
    "store",
    "store_limit",
    "repeat",
    "cluster.address",
    "cluster.studies",
)  # they do not change the result


def tidy(arguments: list[str]) -> list[str]:
    """Refuse unknown keys and choices, take `model=x` for `+model=x`, and quote odd paths."""
    own_folder = any(a.split("=")[0] in _OWN_FOLDER for a in arguments)
    return [a if a.startswith("-") or "=" not in a else _tidy(a, own_folder) for a in arguments]


def composed(overrides: list[str]) -> Any:
    """What Hydra makes of these overrides, as plain values."""
    with initialize_config_dir(str(CONF), version_base="1.3"):
        return resolved(compose("config", tidy(overrides)))


def resolved(composed: Any) -> Any:
    """Hydra's config as plain values."""
    try:
        return OmegaConf.to_container(composed, resolve=True)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{error.full_key}: {reason}. Write \\${{ for a literal ${{.") from None


def config_from(overrides: list[str], launch_folder: Path | None = None) -> Config:
    """The config that the command would run with, for scripts and tests."""
    return parse_config(composed(overrides), launch_folder or Path.cwd())


def _tidy(argument: str, own_folder: bool) -> str:
    # `store` is the folder, so in YAML it cannot also be a section.
    argument = re.sub(r"^\+*store\.limit=", "store_limit=", argument)
    written, _, value = argument.partition("=")
    key = written.lstrip("+~")
    if key.startswith("hydra"):
        return argument
    if key == "target":
        value = ",".join(map(_target_name, value.split(",")))
        if value.isidentifier() and value not in choices(key) and not own_folder:
            from pipeline.targets.registry import target_named  # a program may have added it

            return f"target.name={target_named(value).name}"
    if key in (*_ADDED_GROUPS, "target"):
        for choice in value.strip("[]").split(","):
            if not own_folder and "(" not in value and choice not in choices(key):
                raise UserError(
                    f"Unknown {key} {choice!r}.{suggestion(choice, choices(key))} "
                    f"Choose from {', '.join(choices(key))}.{_OTHER_CHOICES.get(key, '')}"
                )
        return f"{'+' * (key in _ADDED_GROUPS)}{key}={value}"
    if key not in keys(Config) and not key.startswith(_OPEN_MAPS):
        raise UserError(unknown_key(key, Config))
    inner = [name for name in keys(Config) if name.startswith(f"{key}.")]
    if inner and not value.startswith("{"):
        raise UserError(f"{key} is a section. Set one of its keys: {', '.join(inner)}.")
    if key in (
        *PATH_KEYS,
        "repeat",
        "model.revision",
        "cluster.address",
        "cluster.studies",
    ) and not _is_text(argument):
        argument = f"{written}={quoted(value)}"
    try:
        OverridesParser.create().parse_override(argument)
    except HydraException:
        example = shell_command([f"{key}={quoted(value)}"])
        raise UserError(f"Cannot read {argument}. If the value is text, write {example}.") from None
    # These keys exist only in some choices of their group; `++` sets them either way.
    return f"++{argument}" if written.startswith(("hardware.", "target.")) else argument


def _target_name(written: str) -> str:
    name = _TARGET_ALIASES.get(written.lower(), written.lower())
    return name if name in choices("target") else written


def _is_text(argument: str) -> bool:
    """Whether Hydra reads the value as written: as text, null or a sweep, and not as a number."""
    try:
        override = OverridesParser.create().parse_override(argument)
    except HydraException:
        return False
    return override.is_sweep_override() or isinstance(override.value(), str | None)


def quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def command_for(config: Config) -> str:
    """A shell command that gives this configuration."""
    usual = dict(_flatten(defaults()))
    words = [f"target={config.target.name}"]
    values = config.model_dump()
    for key, value in _flatten(values):
        if key not in (*_LOCAL_KEYS, "target.name") and value != usual.get(key):
            words.append(f"{key}={_value(value)}")
    return shell_command(["python", "-m", "pipeline", *words])


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and not prefix:
            yield from _flatten(value, f"{name}.")
        else:
            yield f"{prefix}{name}", value


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_value, value)) + "]"
    if isinstance(value, str):
        plain = value.isascii() and all(c.isalnum() or c in "/._-" for c in value)
        return value if plain and _is_text(f"key={value}") and value != "null" else quoted(value)
    return "null" if value is None else str(value).lower()
