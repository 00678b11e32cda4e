"""Conversations in their common layouts, rendered by the model's own template."""

import ast
import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.data.pictures import is_picture
from pipeline.data.records import is_turns
from pipeline.data.sources import Source, encodable
from pipeline.support.errors import UserError, gist

_LITERAL_CHARACTERS = 1 << 20  # Python's parser takes far more memory than the text does
_ROLES = {"human": "user", "observation": "tool"}
_ROLES |= dict.fromkeys(("gpt", "bot", "model", "function_call"), "assistant")
_MARK = "\ue000"  # a private character, with which no turn starts or ends


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any
    renderer: Any  # a tokenizer, or a processor

    def text(self, messages: Sequence[Any] | None = None, asks: bool = False) -> str:
        """Of its own messages or of others. One that `asks` goes on to where an answer starts."""
        text = self.renderer.apply_chat_template(
            messages or self.messages, tools=self.tools, add_generation_prompt=asks, tokenize=False
        )
        return encodable(text).replace("\r\n", "\n")

    def answers(self) -> list[tuple[int, int]]:
        """Where each of the assistant's turns starts and stops in the text.

        Few templates mark them. So a turn is found as what changes when it says something else.
        """
        text, spans = self.text(), []
        for at, message in enumerate(self.messages):
            if message["role"] == "assistant" and (other := self._with_another_answer(at)) != text:
                start = common_length(text, other)
                stop = len(text) - common_length(text[start:][::-1], other[start:][::-1])
                spans.append((start, stop))
        return spans

    def _with_another_answer(self, at: int) -> str:
        before, (message, *after) = self.messages[:at], self.messages[at:]
        is_parts = isinstance(message["content"], list)
        content = [{"type": "text", "text": _MARK}] if is_parts else _MARK
        try:
            return self.text([*before, {"role": "assistant", "content": content}, *after])
        except Exception:  # the template takes no tool's result without a call
            function = {"function": {"name": _MARK, "arguments": {}}}
            calls = [call | function for call in message.get("tool_calls", [])]
            return self.text([*before, message | {"content": content, "tool_calls": calls}, *after])

    def request(self) -> str:
        """Up to where its last answer starts, or where one would."""
        messages = list(self.messages)
        while len(messages) > 1 and messages[-1]["role"] == "assistant":
            messages.pop()
        return self.text(messages, asks=True)


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of the start that they share."""
    differing = (at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differing, min(len(one), len(other)))


def turns_of(value: Any, role: str) -> list[Any]:
    """A field is turns already, or what `role` says."""
    return value if is_turns(value) else [{"role": role, "content": as_text(value)}]


def history_turns(history: Any) -> list[Any]:
    """Turns, or pairs of what the user and the assistant said."""
    if not (isinstance(history, list) and all(isinstance(pair, list) for pair in history)):
        return turns_of(history, "user")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=False)
    ]


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(map(as_text, value))
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def chat_of(
    turns: list[Any], tools: Any, tokenizer: Any, source: Source, parts: bool = False
) -> Chat | None:
    """With `parts`, `tokenizer` is a processor, whose template takes each turn's list of parts.

    A conversation in which nobody says anything is None.
    """
    if not getattr(tokenizer, "chat_template", None):
        raise UserError(
            f"{source.name} holds conversations, but the model has no chat template. Use its "
            "instruction-tuned variant, or give plain text."
        )
    try:
        messages, tools = [_message(turn) for turn in turns], parsed(tools) or None
        if not parts:
            messages = [m | {"content": _plain_text(m["content"], source)} for m in messages]
        if not any(map(_says_something, messages)):
            source.note("conversations with nothing in a turn's `content` or `value` are left out")
            return None
        chat = Chat(messages, tools, tokenizer)
        text = chat.text()
        others = [m | {"content": f"other {m['content']}"} for m in messages]
        is_lost = not parts and text == chat.text(others)
    except Exception as error:  # a template raises what it likes
        # Only the template's own words are sure not to quote the row.
        is_its_own = gist(error) in str(tokenizer.chat_template)
        reason = gist(error) if is_its_own else type(error).__name__
        raise UserError(
            f"A conversation in {source.name} does not suit the model's template ({reason}). "
            "Each turn needs `role` and `content`, or `from` and `value`."
        ) from None
    if is_lost:
        raise UserError(
            f"The model's chat template leaves out all that the turns of {source.name} say. Check "
            "their roles, or give plain text."
        )
    source.record("template", "the model's chat template")
    given = {name for message in messages for name in message} - {"role", "content"}
    if tools:
        given.add("tools")
    template = str(tokenizer.chat_template) if parts else tokenizer.get_chat_template(tools=tools)
    if ignored := [name for name in given if name not in template]:
        source.note("fields that the model's chat template ignores", *sorted(ignored))
    return chat


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    """In the layout that templates take."""
    message = {name: value for name, value in turn.items() if value not in (None, [])}
    role = str(message.pop("from", None) or message["role"]).lower()
    content = message.pop("value", None) or message.get("content", "")
    if "function_call" in message:
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if "tool_calls" in message:
        message["tool_calls"] = parsed(message["tool_calls"])
        for call in message["tool_calls"]:
            function = call.get("function") or call
            function["arguments"] = parsed(function.get("arguments") or {})
    return message | {"role": _ROLES.get(role, role), "content": content}


def _says_something(message: dict[str, Any]) -> bool:
    content = message["content"]
    parts = content if isinstance(content, list) else [{"text": content}]
    has_content = any(is_picture(part) or part["text"].strip() for part in parts)
    return message["role"] != "system" and (has_content or "tool_calls" in message)


def _plain_text(content: Any, source: Source) -> str:
    if not isinstance(content, list):
        return as_text(content)
    texts = [part.get("text") if isinstance(part, dict) else part for part in content]
    if any(map(is_picture, content)):
        source.note("the model takes no pictures, so those in the turns are left out")
    elif None in texts:
        source.note("the parts of turns that are not text are left out")
    return "".join(filter(None, texts))


def parsed(value: Any) -> Any:
    """Lists and objects are often stored as text: as JSON, or by pandas as Python prints them."""
    if isinstance(value, list):
        return list(map(parsed, value))
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value[:_LITERAL_CHARACTERS])
    return value
