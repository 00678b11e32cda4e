"""What can be told of an answer without judging what it says."""

import ast
import contextlib
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

_LOOP_TOKENS, _LOOP_TURNS = 32, 3  # the least that a loop spans, and goes round
_PARAMETER = re.compile(
    r"""<parameter(?:=| name=")(\w+)"?>[^<]*</parameter>|<arg_key>(\w+)</arg_key>\s*<arg_value>"""
)


def loops(ids: Sequence[int]) -> bool:
    """Whether it closes with the same tokens over and over."""
    for period in range(1, len(ids) // _LOOP_TURNS + 1):
        span = max(_LOOP_TOKENS, _LOOP_TURNS * period)
        if span <= len(ids) and ids[-span:-period] == ids[period - span :]:
            return True
    return False


def call_parses(answer: str, tool: str, arguments: Collection[str]) -> bool | None:
    """Whether it calls the tool with all its arguments. None if it does not name the tool.

    Families write a call in JSON, with the name inside or before it; as Python; or in tags.
    """
    answer = answer.rpartition("</think>")[2]
    if tool not in answer or "<think>" in answer:
        return None
    return any(names >= set(arguments) for names in _argument_names(answer, tool))


def _argument_names(answer: str, tool: str) -> Iterator[set[str]]:
    """By each way of reading the call."""
    call = answer[answer.index(tool) :]
    yield {"".join(names) for names in _PARAMETER.findall(call)}
    with contextlib.suppress(ValueError, RecursionError):
        value, end = json.JSONDecoder().raw_decode(answer, answer.index("{"))
        if not answer[end:].lstrip().startswith("}"):
            yield from _keys(value)
    for closing in re.finditer(r"\)", call):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            if isinstance(tree := ast.parse(call[: closing.end()], mode="eval").body, ast.Call):
                yield {str(keyword.arg) for keyword in tree.keywords}


def _keys(value: Any) -> Iterator[set[str]]:
    """Of a call that is its arguments, or that holds them as an object or as JSON text."""
    if isinstance(value, str):
        value = json.loads(value)
    if isinstance(value, dict):
        yield set(value)
        for name in value.keys() & {"function", "arguments", "parameters"}:
            with contextlib.suppress(ValueError):
                yield from _keys(value[name])
