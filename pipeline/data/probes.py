"""The prompts whose answers break the loss down. Nothing is calibrated or chosen on them."""

from dataclasses import dataclass
from typing import Any

from pipeline.data.prompts import rendered

_REQUESTS = {
    "prose": (
        "In one paragraph, why do lighthouses flash in different patterns?",
        "Write a three-line note that thanks a neighbour for watering my plants.",
        "Briefly, how does a canal lock lift a boat?",
        "Describe a night market in four sentences.",
        "Give two reasons for and two against a four-day week. Keep it short.",
        "What is the difference between a moth and a butterfly? Be brief.",
        "Tell a very short story about a lost glove.",
        "Make this more formal: hey, can't come Tuesday, how about Friday?",
        "In a few sentences, who were the Phoenicians?",
        "Suggest three names for a bicycle repair shop, with a line on each.",
        "My tent is wet and I must pack it. What should I do? Answer briefly.",
        "Write a four-line poem about fog.",
    ),
    "code": (
        "Write a Python function that tells whether brackets are balanced. Only the code.",
        "Write a shell command that lists the five largest files under a folder.",
        "Write a Go function that reverses the words of a string. Only the code.",
        "Write an SQL query for the customers who have placed no order.",
        "Write a regular expression for a date such as 2031-04-09, and explain it in a line.",
        "Fix the bug: def mean(xs): return sum(xs) / len(xs) - 1",
        "Write a TypeScript function that splits an array into chunks of n. Only the code.",
        "Write CSS that centres a box in the window.",
        "Write a Java method for the greatest common divisor. Only the code.",
        "Write a Dockerfile that runs a Python script named app.py.",
        "Write a C++ function that counts the set bits of an integer. Only the code.",
        "What does [x * x for x in range(6) if x % 2] give in Python, and why?",
    ),
    "mathematics": (
        "A tank holds 840 litres and drains 35 a minute. When is it empty?",
        "What is 3/8 + 5/12? Show the steps briefly.",
        "A coat costs 68 after a 15% discount. What did it cost before?",
        "Differentiate x^3 ln x.",
        "In how many ways can 3 of 9 people be chosen?",
        "A right triangle has legs of 20 and 21. How long is its third side?",
        "Is 391 a prime? Give the reason.",
        "Two numbers add up to 50 and differ by 14. Find them.",
        "Write 0.272727... as a fraction.",
        "What is the determinant of the matrix with rows (4, 7) and (2, 6)?",
        "Add up the whole numbers from 15 to 60.",
        "Ana walks 6 km at 4 km/h and rides 18 km at 12 km/h. What is her mean speed?",
    ),
    "other languages": (
        "Warum ist Meerwasser salzig? Antworte in drei Sätzen.",
        "Écris un court message pour annuler un dîner.",
        "¿Por qué migran las aves? Responde brevemente.",
        "Spiega in poche frasi come si prepara il risotto.",
        "Descreva um dia de chuva em três frases.",
        "Почему осенью желтеют листья? Ответь кратко.",
        "请用三句话说明风筝为什么能飞。",
        "虹ができる理由を短く説明してください。",
        "김치를 만드는 방법을 짧게 설명해 주세요.",
        "اشرح باختصار لماذا تتغير الفصول.",
        "संक्षेप में बताइए कि बादल कैसे बनते हैं।",
        "Kediler neden mırlar? Kısaca açıkla.",
    ),
}
_OPENINGS = {
    "prose": (
        "The keeper of the lighthouse had not spoken to anyone since",
        "A canal lock lifts a boat by",
        "Dear Ms Okafor,\n\nThank you for",
        "The Phoenicians were",
        "The town council voted on Monday to",
        "To dry a wet tent,",
        "Moths differ from butterflies in",
        "Critics of the four-day week argue that",
    ),
    "code": (
        "def is_balanced(text: str) -> bool:\n",
        "#!/bin/sh\n# List the five largest files under a folder.\n",
        "func reverseWords(s string) string {\n",
        "-- Customers who have placed no order\nSELECT",
        "export function chunk<T>(items: T[], size: number) {\n",
        "public static int gcd(int a, int b) {\n",
        '<!doctype html>\n<html lang="en">\n',
        "int count_bits(unsigned value) {\n",
    ),
    "mathematics": (
        "Problem: A tank holds 840 litres and drains 35 a minute. When is it empty?\nSolution:",
        "To add 3/8 and 5/12, first",
        "By the product rule, the derivative of x^3 ln x is",
        "Theorem. There are infinitely many primes.\nProof.",
        "The number of ways to choose 3 of 9 people is",
        "Let x + y = 50 and x - y = 14. Then",
        "The determinant of a 2 by 2 matrix",
        "A right triangle has legs of 20 and 21, so",
    ),
    "other languages": (
        "Das Wasser der Meere ist salzig, weil",
        "Le lendemain matin, la boulangère",
        "Muchas aves migran en otoño porque",
        "Per preparare il risotto bisogna",
        "Осенью листья желтеют, потому что",
        "风筝之所以能飞起来，是因为",
        "雨上がりに虹が見えるのは、",
        "تتغير الفصول لأن",
    ),
}
# Each tool's description, its arguments and the requests that need it. No prose holds such a name.
_TOOLS = {
    "get_tide_times": (
        "Give the tides at a port.",
        {"port": "string"},
        ("When is high tide in Brest?", "Check the tides at Hobart.", "Is the tide out in Cork?"),
    ),
    "convert_money": (
        "Convert an amount between currencies.",
        {"amount": "number", "source": "string", "target": "string"},
        ("Convert 250 euros to yen.", "What is 19.99 USD in pounds?", "Change 80 CHF to SEK."),
    ),
    "start_timer": (
        "Start a countdown.",
        {"minutes": "integer", "label": "string"},
        ("Time my eggs for 7 minutes.", 'Set a 45-minute timer "nap".', "Time an hour of piano."),
    ),
    "track_parcel": (
        "Find where a parcel is.",
        {"number": "string"},
        ("Where is parcel QX-20417?", "Has 7731 0092 arrived?", "Track my order, number B55/9."),
    ),
}


@dataclass(frozen=True)
class Question:
    kind: str  # of the text that answers it
    ids: list[int]
    tool: str | None = None  # that the answer should call
    arguments: tuple[str, ...] = ()


def questions(tokenizer: Any) -> list[Question]:
    """Requests for a chat model, and openings for any other."""
    if not tokenizer.chat_template:
        return [Question(k, tokenizer(x).input_ids) for k, own in _OPENINGS.items() for x in own]

    def ids(request: str, *tools: Any) -> list[int]:
        text = rendered(tokenizer, [{"role": "user", "content": request}], tools)
        return tokenizer(text, add_special_tokens=False).input_ids

    asked = [Question(kind, ids(text)) for kind, own in _REQUESTS.items() for text in own]
    for name, (description, types, requests) in _TOOLS.items():
        properties = {key: {"type": kind, "description": key} for key, kind in types.items()}
        parameters = {"type": "object", "properties": properties, "required": list(types)}
        function = {"name": name, "description": description, "parameters": parameters}
        tool = {"type": "function", "function": function}
        asked += [Question("tool calls", ids(x, tool), name, tuple(types)) for x in requests]
    return asked
