"""What an instruct model is asked, so that it can write its own calibration text."""

import json
import random
from collections.abc import Iterator, Sequence
from typing import Any

from pipeline.support.errors import UserError, gist

# Each split has subjects of its own, so no request is shared between two of them.
SUBJECTS = {
    "fit": (
        *("volcanoes", "inflation", "vaccines", "the Roman Empire", "chess", "jazz", "bread"),
        *("climate change", "black holes", "contract law", "football", "photosynthesis"),
        *("the printing press", "sleep", "railways", "elections", "coral reefs", "cryptography"),
    ),
    "search": ("earthquakes", "pensions", "the Silk Road", "opera", "antibiotics", "bridges"),
    "report": ("glaciers", "insurance", "the Aztecs", "cinema", "the heart", "satellites"),
}
PROSE = (
    "Explain {subject} to a curious beginner.",
    "Write an encyclopedia article about {subject}, with names, dates and figures.",
    "Write a short news report about {subject}.",
    "Tell a story in which {subject} matters.",
    "What are three common mistakes that people make about {subject}? Give a list.",
    "Make up an arithmetic problem about {subject}, and solve it step by step.",
)
CODE = (
    "Write a Python class that stores and searches records about {subject}, with tests.",
    "Write a JavaScript function that sorts and filters a list of facts about {subject}.",
    "Design SQL tables for data about {subject}, and write a query that joins them.",
    "Write a C program that reads numbers about {subject} from a file and prints their mean.",
)
LANGUAGES = (
    "Schreibe auf Deutsch einen kurzen Aufsatz zu diesem Thema: {subject}.",
    "Explique ce sujet en français : {subject}.",
    "Escribe en español un artículo sobre este tema: {subject}.",
    "请用中文介绍这个主题：{subject}。",
    "次のテーマについて日本語で説明してください：{subject}。",
    "Расскажи по-русски на эту тему: {subject}.",
)
_CALLS = (
    "Look up the five latest articles about {subject}.",
    "Find two books on {subject} for me.",
)
_TOOL = {
    "type": "function",
    "function": {
        "name": "search",
        "description": "Search a library's catalogue.",
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "What to look for."},
                "limit": {"type": "integer", "description": "The most results."},
            },
            "required": ["query"],
        },
    },
}


def prompts(tokenizer: Any, split: str, seed: int) -> Iterator[list[int]]:
    """Requests without end, as ids in the chat template, each up to where its answer starts."""
    forms = (*PROSE, *PROSE, *CODE, *LANGUAGES, *_CALLS)
    requests = [(form, subject) for form in forms for subject in SUBJECTS[split]]
    generator = random.Random(seed)
    while True:
        for form, subject in generator.sample(requests, len(requests)):
            yield asking(tokenizer, form.format(subject=subject), with_tool=form in _CALLS)


def asking(tokenizer: Any, request: str, with_tool: bool = False) -> list[int]:
    text = rendered(tokenizer, [{"role": "user", "content": request}], [_TOOL] * with_tool)
    return tokenizer(text, add_special_tokens=False).input_ids


def rendered(tokenizer: Any, turns: list[dict[str, Any]], tools: Sequence[Any] = ()) -> str:
    """Up to where the answer starts. A template that takes no tools gets them in the request."""
    try:
        if tools and "tools" not in tokenizer.get_chat_template(tools=tools):
            *earlier, last = turns
            listed = "\n".join(map(json.dumps, tools))
            request = f"Answer in JSON with a call of this tool: {listed}\n\n{last['content']}"
            turns, tools = [*earlier, last | {"content": request}], ()
        return tokenizer.apply_chat_template(
            turns, tools=list(tools) or None, add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # a template raises what it likes
        raise UserError(
            f"The model's chat template fails on a plain request ({gist(error)}). Give data.path."
        ) from None
