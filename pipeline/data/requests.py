"""The user's own prompts, for the report's samples."""

from itertools import islice
from typing import Any

from pipeline.data.documents import documents
from pipeline.data.prompts import asking
from pipeline.data.sources import open_source
from pipeline.support.errors import UserError
from pipeline.support.kinds import RUNNING_TEXT

_MOST = 32


def as_prompt(tokenizer: Any, text: str) -> list[int]:
    """A request to a chat model, and an opening for any other."""
    return asking(tokenizer, text) if tokenizer.chat_template else tokenizer(text).input_ids


def read_prompts(path: str, tokenizer: Any, positions: int | None) -> list[tuple[str, list[int]]]:
    """Each one's text and ids. It is a line, a row, or a conversation up to its last answer."""
    read = documents(open_source(path, None), RUNNING_TEXT, tokenizer)
    prompts = []
    for document in islice((each for each in read if each.text.strip()), _MOST + 1):
        if document.chat:
            text = document.chat.request()
            prompts.append((text, tokenizer(text, add_special_tokens=False).input_ids))
        else:
            prompts.append((text := document.text.strip(), as_prompt(tokenizer, text)))
        if positions and positions <= len(prompts[-1][1]):
            raise UserError(
                f"Prompt {len(prompts)} of {path} leaves no room for an answer in the "
                f"{positions:,} tokens that the model takes. Shorten it."
            )
    if not 0 < len(prompts) <= _MOST:
        amount = "too many" if prompts else "no"
        raise UserError(f"{path} holds {amount} prompts. Give 1 to {_MOST} in evaluate.prompts.")
    return prompts
