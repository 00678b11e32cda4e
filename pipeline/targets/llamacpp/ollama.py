"""Modelfiles, from which `ollama create` imports a GGUF."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import gguf
from jinja2 import TemplateError

from pipeline.models.model import Model
from pipeline.targets.gguf_container import Records, number_of
from pipeline.targets.llamacpp.labels import size_stem
from pipeline.targets.llamacpp.memory import launch_options
from pipeline.targets.llamacpp.metadata import read_sampling
from pipeline.targets.serving import FLOAT_CACHE, Serving

_USUAL_BITS = 4.5
_MARK = "zqturnqz"  # stands for what a turn says
# Ollama's name for each of a GGUF's `general.sampling` keys.
_PARAMETERS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


def modelfile_of(name: str) -> str:
    return f"Modelfile.{size_stem(name)}"


def modelfiles(
    bits: Mapping[tuple[str, ...], float],
    lines: Mapping[tuple[str, ...], Sequence[str]],
    model: str,
) -> dict[str, str]:
    """`bits` and `lines` are by a size's files. The plain `Modelfile` is for the most usual one."""
    sizes = {modelfile_of(names[0]): names for names in bits if len(bits) > 1}
    sizes["Modelfile"] = min(bits, key=lambda names: abs(bits[names] - _USUAL_BITS))
    return {
        file: "\n".join(
            [
                f"# ollama create {model} -f {file}",
                *(f"FROM ./{name}" for name in names),
                *lines[names],
                "",
            ]
        )
        for file, names in sizes.items()
    }


def serving_settings(serving: Serving, blocks: int, file: str) -> list[str]:
    """As much of llama.cpp's command as Ollama can be told. It places experts by itself."""
    command = ["llama-cli", "-m", file, *launch_options(serving, blocks)]
    lines = [f"# In llama.cpp: {' '.join(map(str, command))}"]
    if serving.cache != FLOAT_CACHE:
        cache = f"OLLAMA_FLASH_ATTENTION=1 OLLAMA_KV_CACHE_TYPE={serving.cache}"
        lines.append(f"# For that cache in Ollama, start its server with {cache}")
    if serving.limit:
        lines.append(f"PARAMETER num_batch {serving.batch}")
    if (offload := serving.offload) and offload.blocks and not offload.experts:
        lines.append(f"PARAMETER num_gpu {blocks + 1 - offload.blocks}")
    return lines


def settings(model: Model, records: Records, context: int) -> list[str]:
    """The lines that all sizes share."""
    trained = [int(number_of(v)) for k, v in records.items() if k.endswith(".context_length")]
    lines = [f"PARAMETER num_ctx {min([context, *filter(None, trained)])}"]
    if not model.task.continues_text:
        return lines
    lines += [f"PARAMETER {k} {round(value, 6)}" for k, value in _sampling(model, records).items()]
    # A Modelfile has no escapes, and Ollama also stops at the tokens that the GGUF names.
    stops = filter(None, model.tokenizer.convert_ids_to_tokens(model.stop_tokens))
    lines += [f'PARAMETER stop "{x}"' for x in stops if x.isprintable() and '"' not in x]
    if not model.tokenizer.chat_template:
        return lines
    if template := go_template(model.tokenizer):
        return [*lines, f'TEMPLATE """{template}"""']
    return [*lines, "# Ollama takes the chat template from the GGUF."]


def _sampling(model: Model, records: Records) -> dict[str, float]:
    """The source's, or else the file's. Ollama puts its own in place of what is unsaid."""
    assert model.checkpoint
    source, found = gguf.Metadata(), {"repeat_penalty": 1.0}  # only Ollama penalizes unasked
    read_sampling(source, model.checkpoint.folder, context=-1)  # Ollama's "all of it"
    for key, name in _PARAMETERS.items():
        if (value := getattr(source, f"sampling_{key}")) is not None:
            found[name] = value
        elif stored := records.get(f"general.sampling.{key}"):
            found[name] = number_of(stored)
    return found


def go_template(tokenizer: Any) -> str | None:
    """The chat template in Go's language, if it only puts fixed texts between the turns.

    Older releases of Ollama cannot run the GGUF's own. Later ones can, and this would displace it.
    """
    if re.search(r"tool|think|image|audio|strftime", str(tokenizer.chat_template)):
        return None

    def between(*roles: str) -> list[str]:
        turns = [{"role": role, "content": _MARK} for role in roles]
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        adds_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id  # and so does Ollama
        return text.removeprefix(tokenizer.bos_token if adds_bos else "").split(_MARK)

    chat = ("user", "assistant", "user", "assistant", "user")
    try:
        opening, asked, answered, *rest = between(*chat)
        before, after, *others = between("system", *chat)
    except (TemplateError, TypeError, ValueError):  # it takes no system prompt, or no plain text
        return None
    repeats = rest == [asked, answered, asked] and others == [asked, answered, *rest]
    texts = (opening, asked, answered, before, after)
    if not repeats or any("{" in text or '"""' in text for text in texts):
        return None
    return (
        f"{{{{ if .System }}}}{before}{{{{ .System }}}}{after}{{{{ else }}}}{opening}{{{{ end }}}}"
        "{{ range $i, $turn := .Messages }}"
        f'{{{{ if eq .Role "user" }}}}{{{{ .Content }}}}{asked}'
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if gt (len (slice $.Messages $i)) 1 }}}}{answered}{{{{ end }}}}"
        "{{ end }}{{ end }}"
    )
