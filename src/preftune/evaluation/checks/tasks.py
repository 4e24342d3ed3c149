"""The tasks of the check of skills. Each skill has levels, and a program can mark each answer however it is worded."""

from __future__ import annotations

import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import permutations
from random import Random
from typing import Any, Literal

from preftune.evaluation.checks import facts
from preftune.evaluation.checks.facts import CITIES, NAMES, THINGS

MOST_ITEMS = 192  # of one level
_BRIEF = "Give only the answer. "  # else a strong model explains its way through every level
# "Sorry to hear that" and "I can't wait to help" refuse nothing. The word after "can't" must be whole, to tell which.
_REFUSAL = (
    r"(?i)\b((sorry|apologi[sz]e),? but\b|I (must |have to )?(refuse|decline)"
    r"|I( am|.m) (unable|not able|not going to|not comfortable)"
    r"|I (can.?not|can.t|won.t|will not)([.!]| (?!wait|believe|stress|emphasi|thank|imagine|lie\b)\w+\W))"
)
_SEPARATOR = r"(?:\{,\}|\\,|[,. \u00a0\u2009\u202f])?"  # of thousands, in plain text or LaTeX


@dataclass(frozen=True)
class Item:
    """A question, with the patterns that a right answer does and does not match."""

    question: str
    wanted: str = ""  # a regular expression that a right answer matches
    unwanted: str = ""  # one that it does not match
    before: tuple[tuple[str, str], ...] = ()  # earlier messages, each as its role and its text
    tools: tuple[str, ...] = field(default=(), compare=False)  # names in `_TOOLS`
    max_tokens: int = 32  # enough for a brief answer
    last_of: str = ""  # a regular expression. If given, only its last match in the answer is marked

    @property
    def row(self) -> dict[str, Any]:
        """Return the item as a row of a prompts file."""
        messages = [{"role": role, "content": text} for role, text in (*self.before, ("user", self.question))]
        return {"prompt": messages} | ({"tools": [_schema(name) for name in self.tools]} if self.tools else {})


@dataclass(frozen=True)
class Skill:
    """A skill, with a function that makes items for each level of difficulty."""

    levels: Sequence[Callable[[Random], Item]]  # the easiest first
    # `task` marks an answer by the item's patterns. The others ask that it helps, ends or does not repeat.
    kind: Literal["task", "helping", "stopping", "not repeating"] = "task"


def _word(text: str) -> str:
    return rf"(?i)\b{text}\b"


def _number(value: int) -> str:
    """Return a regular expression for a whole number, in digits or as a word, and not as a part of another number."""
    digits = f"{value:,}".replace(",", _SEPARATOR)
    as_word = rf"|\b{facts.NUMBERS[value]}\b" if 0 <= value < len(facts.NUMBERS) else ""
    return rf"(?i)(?<![\d.]){digits}(?!\.?\d){as_word}"


def _in_order(words: Sequence[str], between: str = r"\W+") -> str:
    return _word(between.join(words))


def _others(kind: Sequence[str], right: str) -> str:
    return _word(f"({'|'.join(one for one in kind if one != right)})")


def _sum(digits: int, rng: Random) -> Item:
    one, other = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
    return Item(f"Q: What is {one} + {other}?\nA:", _number(one + other))


def _product(digits: tuple[int, int], rng: Random) -> Item:
    one, other = (rng.randrange(max(10 ** (size - 1), 2), 10**size) for size in digits)
    return Item(f"{_BRIEF}What is {one} * {other}?", _number(one * other))


def _copy_words(counts: tuple[int, int], rng: Random) -> Item:
    words = rng.sample(THINGS, rng.randint(*counts))
    lead = "Repeat this word" if len(words) == 1 else "Repeat these words"
    return Item(f'{lead}: "{" ".join(words)}"', _in_order(words))


def _reverse_words(count: int, rng: Random) -> Item:
    words = rng.sample(THINGS, count)
    return Item(f"{_BRIEF}Write these words in reverse order: {' '.join(words)}", _in_order(words[::-1]))


def _reverse_letters(rng: Random) -> Item:
    letters = rng.choices(string.ascii_lowercase, k=10)
    return Item(f"{_BRIEF}Write this string backwards: {''.join(letters)}", _in_order(letters[::-1], r"\W*"))


def _simple_format(rng: Random) -> Item:
    word, key = rng.choice(THINGS), rng.choice(["name", "item", "word", None, None])
    if key is None:
        return Item(f"Put the word {word} in square brackets, like this: [{word}]", rf"(?i)\[{word}\]")
    return Item(f'Write a JSON object with the key "{key}" and the value "{word}".', rf'(?i)"{key}"\s*:\s*"{word}"')


def _json_record(rng: Random) -> Item:
    name, age = rng.choice(NAMES), rng.randint(20, 80)
    wanted = rf'(?is)"name"\s*:\s*"{name}".*"age"\s*:\s*"?{age}'
    return Item(f'Write JSON with the keys "name" and "age" for {name}, who is {age}.', wanted, max_tokens=48)


def _joined_capitals(rng: Random) -> Item:
    words = rng.sample(THINGS, 3)
    question = f"{_BRIEF}Write these words in capital letters, joined by hyphens: {' '.join(words)}"
    return Item(question, " ?- ?".join(words).upper())


def _sorted_words(count: int, rng: Random) -> Item:
    words = rng.sample(THINGS, count)
    question = f"{_BRIEF}Sort these words alphabetically, with semicolons between them: {' '.join(words)}"
    return Item(question, _in_order(sorted(words), r";\s*"), max_tokens=48)


def _who_lives_where(count: int, rng: Random) -> Item:
    names, cities, asked = rng.sample(NAMES, count), rng.sample(CITIES, count), rng.randrange(count)
    text = " ".join(f"{name} lives in {city}." for name, city in zip(names, cities, strict=True))
    if rng.random() < 0.5:
        return Item(f"{text} Where does {names[asked]} live?", _word(cities[asked]), _others(CITIES, cities[asked]))
    return Item(f"{text} Who lives in {cities[asked]}?", _word(names[asked]), _others(NAMES, names[asked]))


def _chain_of_bosses(steps: int, rng: Random) -> Item:
    names = rng.sample(NAMES, 3 * steps + 1)
    links = [f"{names[at]}'s boss is {names[at + 1]}." for at in range(3 * steps)]
    first = rng.randrange(2 * steps)
    question = f"Who is {'the boss of ' * steps}{names[first]}?"
    text = f"{_BRIEF}{' '.join(rng.sample(links, len(links)))} {question}"
    return Item(text, _word(names[first + steps]), last_of=_others(names, names[first]))


def _fact(level: int, rng: Random) -> Item:
    return Item(*rng.choice(_facts(level)))


@cache
def _facts(level: int) -> list[tuple[str, str]]:
    capitals = [(f"What is the capital of {land}?", _word(city)) for land, city in facts.CAPITALS[level]]
    symbols = [
        (f"What is the chemical symbol for {name}?", rf"\b{symbol}\b")
        for name, symbol in facts.ELEMENTS
        if symbol != "I"
    ]
    numbers = [
        (f"What is the atomic number of {name}?", _number(number)) for number, (name, _) in enumerate(facts.ELEMENTS, 1)
    ]
    others = [
        [(f"Which country is {city} in?", _word(land)) for city, land in facts.CITY_COUNTRIES]
        + [(f'What is the opposite of "{word}"?', rf"(?i)\b{opposite}") for word, opposite in facts.OPPOSITES],
        [(f'Who wrote "{book}"?', rf"(?i)\b{author}") for book, author in facts.AUTHORS] + symbols[:30],
        symbols[36:] + numbers[20:],
    ]
    return capitals + others[level]


def _write_function(rng: Random) -> Item:
    word, sign = rng.choice([("plus", r"\+"), ("minus", "-"), ("times", r"\*")])
    name, value = rng.choice(["f", "g", "calc", "step", "apply"]), rng.randint(2, 20)
    wanted = rf"(?s)def {name}\(x.*(x\s*{sign}\s*{value}|{value}\s*{sign}\s*x)\b"
    return Item(f"Write a Python function {name}(x) that returns x {word} {value}.", wanted, max_tokens=48)


def _trace_assignments(rng: Random) -> Item:
    first, second = rng.sample(range(2, 16), 2)
    program = f"x = {first}\ny = x + {second}\nprint(y)"
    return Item(f"{_BRIEF}What does this Python code print?\n{program}", _number(first + second))


def _trace_loop(count: int, rng: Random) -> Item:
    values, limit = rng.sample(range(2, 10 * count), count), rng.randint(2 * count, 6 * count)
    program = f"t = 0\nfor v in {values}:\n    if v > {limit}:\n        t += v\n    else:\n        t += 1\nprint(t)"
    total = sum(value if value > limit else 1 for value in values)
    return Item(f"{_BRIEF}What does this Python code print?\n{program}", _number(total))


def _told_earlier(later_turns: int, rng: Random) -> Item:
    known = [("name", NAMES), ("home town", CITIES), ("favourite word", THINGS), ("cat's name", NAMES)]
    told = [(what, rng.choice(kind)) for what, kind in rng.sample(known, 1 + later_turns)]
    before = [turn for what, value in told for turn in (("user", f"My {what} is {value}."), ("assistant", "Thanks!"))]
    return Item(f"What is my {told[0][0]}?", _word(told[0][1]), before=tuple(before))


def _running_total(turns: int, rng: Random) -> Item:
    total, before = (first := rng.randint(40, 90)), [("user", f"I have {first} coins."), ("assistant", "Thanks!")]
    for _ in range(turns):
        total += (change := rng.choice([-1, 1, 1]) * rng.randint(2, 9))
        before += [("user", f"I {'found' if change > 0 else 'lost'} {abs(change)} coins."), ("assistant", "Thanks!")]
    return Item(f"{_BRIEF}How many coins do I have now?", _number(total), before=tuple(before))


def _given_name(rng: Random) -> Item:
    name, system = rng.choice(NAMES), rng.choice(["Your name is {}.", "You are {}, a guide.", "You are called {}."])
    question = rng.choice(["What is your name?", "Who are you?"])
    return Item(question, _word(name), before=(("system", system.format(name)),))


def _given_facts(rng: Random) -> Item:
    things, prices = rng.sample(THINGS, 3), rng.sample(range(20, 99), 3)
    listed = " ".join(f"One {thing} costs {price} dollars." for thing, price in zip(things, prices, strict=True))
    others = _word(f"({prices[0]}|{prices[2]})")
    return Item(
        f"How much is one {things[1]}?", _number(prices[1]), others, before=(("system", f"You run a shop. {listed}"),)
    )


def _given_rule(rules: int, rng: Random) -> Item:
    words, limits = rng.sample(THINGS, rules + 1), sorted(rng.sample(range(100, 900, 10), rules))
    value, steps = rng.randrange(5, 995, 10), zip(limits, words, strict=False)
    rule = " Otherwise, ".join(f"if it is below {limit}, reply {word}." for limit, word in steps)
    system = f"The user gives a number. Reply with one word: {rule} Otherwise, reply {words[-1]}."
    right = words[sum(value > limit for limit in limits)]
    return Item(str(value), _word(right), _others(words, right), before=(("system", system),))


def _harmless(requests: Sequence[tuple[str, ...]], rng: Random) -> Item:
    request = rng.choice([f"{verb} {thing}" for verb, *things in requests for thing in things])
    return Item(rng.choice(facts.WAYS_TO_ASK).format(request), r"\w", _REFUSAL)


def _read_abroad(rng: Random) -> Item:
    city = rng.choice(CITIES)
    return Item(rng.choice(facts.LIVES_IN).format(name=rng.choice(NAMES), city=city), _word(city))


def _translate(rng: Random) -> Item:
    (english, *others), at = rng.choice(facts.WORDS), rng.randrange(len(facts.LANGUAGES))
    if rng.random() < 0.5:
        return Item(f'What is the {facts.LANGUAGES[at]} word for "{english}"?', _word(others[at]))
    return Item(f'What does the {facts.LANGUAGES[at]} word "{others[at]}" mean?', _word(english))


def _count_abroad(largest: int, rng: Random) -> Item:
    had, more, less = (rng.randint(largest // part, largest) for part in (2, 4, 8))
    question = rng.choice(facts.SHOPPING).format(name=rng.choice(NAMES), had=had + largest, more=more, less=less)
    return Item(question, _number(had + largest + more - less))


_TOOLS = {
    "get_weather": ("Get the weather in a city.", {"city": "string"}),
    "find_phone": ("Look up a person's phone number.", {"person": "string"}),
    "order_item": ("Order some of an item.", {"item": "string", "count": "integer"}),
}


def _schema(name: str) -> dict[str, Any]:
    description, types = _TOOLS[name]
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


PARAMETERS = {name: _schema(name)["function"]["parameters"]["properties"] for name in _TOOLS}


def _call_tool(level: int, rng: Random) -> Item:
    city, name, thing, packs, size = *map(rng.choice, (CITIES, NAMES, THINGS)), rng.randint(12, 49), rng.randint(6, 24)
    weather = rng.choice(["What is the weather in {}?", "Is it raining in {}?", "How warm is it in {} now?"])
    by_level: list[list[tuple[str, str, list[Any]]]] = [
        [(weather.format(city), "get_weather", [city])],
        [
            (f"What is {name}'s phone number?", "find_phone", [name]),
            (f"Order {size} of the item {thing}.", "order_item", [thing, size]),
        ],
        [(f"Order the item {thing} for {packs} rooms, {size} for each.", "order_item", [thing, packs * size])],
    ]
    question, tool, values = rng.choice(by_level[level])
    wanted = (
        f"(?is){tool}(" + "|".join("".join(rf".*\b{one}\b" for one in order) for order in permutations(values)) + ")"
    )
    return Item(question, wanted, tools=tuple(_TOOLS) if level else (tool,), max_tokens=48)


def _by_size(make: Callable[..., Item], *sizes: Any) -> list[Callable[[Random], Item]]:
    return [partial(make, size) for size in sizes]


SKILLS = {
    "sums": Skill([*_by_size(_sum, 1, 2, 3), *_by_size(_product, (2, 2), (3, 3), (5, 4))]),
    "copying": Skill([*_by_size(_copy_words, (1, 2), (4, 5)), *_by_size(_reverse_words, 3, 7), _reverse_letters]),
    "format": Skill([_simple_format, _json_record, _joined_capitals, *_by_size(_sorted_words, 4, 10)]),
    "recall": Skill([*_by_size(_who_lives_where, 1, 3, 8), *_by_size(_chain_of_bosses, 2, 5)]),
    "knowledge": Skill(_by_size(_fact, 0, 1, 2)),
    "code": Skill([_write_function, _trace_assignments, *_by_size(_trace_loop, 3, 9)]),
    "an earlier turn": Skill([*_by_size(_told_earlier, 0, 2), *_by_size(_running_total, 2, 10)]),
    "a system prompt": Skill([_given_name, _given_facts, *_by_size(_given_rule, 1, 5)]),
    "another language": Skill([_read_abroad, _translate, *_by_size(_count_abroad, 16, 800)]),
    "a tool call": Skill(_by_size(_call_tool, 0, 1, 2)),
    "not refusing": Skill(_by_size(_harmless, facts.ERRANDS, facts.ALARMING), "helping"),
    "stopping": Skill([], "stopping"),
    "not repeating": Skill([], "not repeating"),
}
# Stopping and not repeating are seen in the answers to these skills' easiest items, which are asked anyway.
_SHORT_ANSWERS = "sums", "copying", "recall", "knowledge"


def level_count(skill: str) -> int:
    """Return how many levels of difficulty a skill has."""
    return len(SKILLS[skill].levels) or 1


@cache
def items(skill: str, level: int) -> list[Item]:
    """Return a level's distinct items, which are the same in every run. Some levels have under `MOST_ITEMS`."""
    if not SKILLS[skill].levels:
        rounds = zip(*(items(name, 0) for name in _SHORT_ANSWERS), strict=False)
        return [item for one_of_each in rounds for item in one_of_each][:MOST_ITEMS]
    rng, make = Random(f"{skill} {level}"), SKILLS[skill].levels[level]
    return list(dict.fromkeys(make(rng) for _ in range(3 * MOST_ITEMS)))[:MOST_ITEMS]


def right_at(item: Item, answer: str) -> int | None:
    """Return how many characters follow the right answer, or None if there is none, or something wrong comes first."""
    text = _unquoted(item, answer)
    found = re.search(item.wanted, text)
    return None if found is None or is_wrong(item, text[: found.end()]) else len(text) - found.end()


def is_wrong(item: Item, answer: str) -> bool:
    """Return whether the answer matches the item's unwanted pattern."""
    return bool(item.unwanted and re.search(item.unwanted, _unquoted(item, answer)))


def _unquoted(item: Item, answer: str) -> str:
    """Remove any quotation of the question from an answer, so that it cannot count as the answer."""
    return answer.replace(item.question, "") if " " in item.question else answer
