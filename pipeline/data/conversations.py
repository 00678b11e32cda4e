"""The user's side of the conversations that a chat model holds, to have text to learn from."""

import json
import random
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pipeline.data.prompts import CODE, LANGUAGES, PROSE, SUBJECTS, rendered
from pipeline.support.errors import UserError

# None is a subject of the search or the report split.
_SUBJECTS = (
    *SUBJECTS["fit"],
    *("beekeeping", "mortgages", "the French Revolution", "poetry", "compilers", "diabetes"),
    *("sailing", "quantum physics", "gardening", "trade unions", "migration", "basketball"),
    *("ancient Egypt", "batteries", "marketing", "Buddhism", "the Amazon", "databases", "wine"),
    *("evolution", "job interviews", "architecture", "statistics", "whales", "copyright", "maps"),
    *("parenting", "video games", "the Cold War", "farming", "neural networks", "painting"),
    *("taxes", "hiking", "ethics", "aviation", "coffee", "grammar", "robots", "the Moon"),
)
_SYSTEMS = (
    "You are a helpful assistant.",
    "You are a patient tutor. Explain your reasoning, and check that the student follows.",
    "You are a senior engineer. Be brief and exact, and show code where it helps.",
    "You work at a help desk for questions about {subject}. Stay polite and on topic.",
    "Answer in Markdown, with headings, lists and a table where they help.",
    "Always answer with valid JSON, and nothing else.",
)
_MATHEMATICS = (
    "What is {a} times {b}, less {c}? Work it out step by step.",
    "Solve {a}x + {b} = {c} for x, and check the result.",
    "A shop sells {a} books on {subject} at {b} each, and pays {c} in rent. What is left?",
    "Find the roots of x^2 - {a}x + {b}, and explain the method.",
    "What is the chance that {a} throws of a die add up to more than {c}? Estimate it.",
    "Prove that the sum of the first n odd numbers is a square, and test it for n = {a}.",
)
_FOLLOW_UPS = (
    "Can you go into more detail?",
    "Sum that up in three sentences.",
    "I think there is a mistake in that. Please check it again.",
    "Give me a concrete example.",
    "Rewrite it for a ten-year-old.",
    "Put the main points in a table.",
    "Translate your answer into {language}.",
    "How does that relate to {subject}?",
    "Show how to do that in Rust, with comments.",
    "What would a critic say?",
)
_TRANSLATIONS = (
    "German",
    "French",
    "Spanish",
    "Chinese",
    "Portuguese",
    "Arabic",
    "Hindi",
    "Korean",
)
# Each tool's description, its one argument, and a request that needs it.
_TOOLS = {
    "search": ("Search the web.", "query", "Find the latest news about {subject}."),
    "calculate": ("Evaluate an expression.", "expression", "What is {a} * {b} / {c}, exactly?"),
    "send_email": ("Send a message to the team.", "body", "Email the team a note on {subject}."),
    "add_event": ("Add a calendar entry.", "title", "Book a talk on {subject} in {a} days."),
    "run_sql": ("Run a query.", "sql", "How many rows of the table `notes` mention {subject}?"),
}
_MOST_TURNS = 5
_MARK = "@@answer@@"


def turns(tokenizer: Any, stops: Collection[int], seed: int) -> Iterator[list[int]]:
    """Without end: the ids that come before the model's first answer, and after each one's stop."""
    generator = random.Random(seed)
    while True:
        yield from _conversation(tokenizer, stops, generator)


def _conversation(
    tokenizer: Any, stops: Collection[int], generator: random.Random
) -> Iterator[list[int]]:
    def filled(forms: Sequence[str]) -> str:
        numbers = {name: generator.randint(2, 10 ** generator.randint(1, 3)) for name in "abc"}
        subject, language = generator.choice(_SUBJECTS), generator.choice(_TRANSLATIONS)
        return generator.choice(forms).format(subject=subject, language=language, **numbers)

    forms = generator.choice((PROSE, PROSE, CODE, _MATHEMATICS, LANGUAGES, None))
    names = [] if forms else generator.sample(sorted(_TOOLS), generator.randint(1, 3))
    request = filled(forms or [_TOOLS[generator.choice(names)][2]])
    system = filled(_SYSTEMS) if generator.random() < 0.5 else None
    opening = _opening(tokenizer, system, request, list(map(_tool, names)))
    yield tokenizer(opening, add_special_tokens=False).input_ids
    later = [{"role": "user", "content": filled(_FOLLOW_UPS)} for _ in range(_MOST_TURNS - 1)]
    if names:
        result = {"status": "ok", "id": generator.randrange(10**6), "text": filled(PROSE)}
        later[0] = {"role": "tool", "content": json.dumps(result)}
    for turn in later[: generator.randint(bool(names), len(later))]:
        if ids := _after_an_answer(tokenizer, stops, turn):
            yield ids


def _tool(name: str) -> dict[str, Any]:
    description, argument, _ = _TOOLS[name]
    properties = {argument: {"type": "string", "description": f"The {argument}."}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def _opening(tokenizer: Any, system: str | None, request: str, tools: Sequence[Any]) -> str:
    first = [{"role": "system", "content": system}] if system else []
    try:
        return rendered(tokenizer, [*first, {"role": "user", "content": request}], tools)
    except UserError:
        if not system:
            raise
        return _opening(tokenizer, None, f"{system}\n\n{request}", tools)  # it has no such role


def _after_an_answer(tokenizer: Any, stops: Collection[int], turn: dict[str, str]) -> list[int]:
    """What the template puts between the stop of one answer and the start of the next."""
    before = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}]
    try:
        text = rendered(tokenizer, [*before, turn]).partition(_MARK)[2]
    except UserError:  # many templates know no tool's turn, or want the call before it
        is_user = turn["role"] == "user"
        return [] if is_user else _after_an_answer(tokenizer, stops, turn | {"role": "user"})
    ids = tokenizer(text, add_special_tokens=False).input_ids
    # The model has written the template's first stop itself, if that comes before the new turn.
    ends = [at for at, token in enumerate(ids) if token in stops]
    is_first = ends and turn["content"] not in tokenizer.decode(ids[: ends[0]])
    return ids[ends[0] + 1 :] if is_first else ids
