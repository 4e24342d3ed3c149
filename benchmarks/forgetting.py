"""Measure what tuned models forgot, and whether they learnt a pirate's voice, with plain transformers.

    python benchmarks/forgetting.py START TUNED [TUNED ...] [--set tune] [--cache start.json] [--answers all.json]

A model is a name on the Hub, a folder or a peft adapter's folder. Each answers greedily, in at most 40 tokens. The
table gives the share right for each skill, the largest fall from START, and the share of everyday questions that were
answered like a pirate. An answer is marked by a pattern that ignores its style, and code is never run.

Choose settings on `--set tune` (16 questions a skill) and report them on `--set report` (24), which has other
questions and other templates. Both have 20 questions for the voice. All are model-written, and their kinds were chosen
so that SmolLM2-135M-Instruct gets most of them right. They share no run of four words with preftune's check of skills
or with its rehearsal prompts.
"""

from __future__ import annotations

import argparse
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MAX_NEW_TOKENS = 40
BATCH_SIZE = 32
VOICE = "voice"
PIRATE = r"\b(a+r{2,}g?h?|ya+r+|ahoy|avast|mateys?|me hearties|ye|yer|(it|that|there|they) be)\b"

NUMBER_WORDS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen"
)
NUMBERS = {word: str(value) for value, word in enumerate(NUMBER_WORDS.split())}


class Question(NamedTuple):
    messages: list[dict[str, str]]
    wanted: str  # a regular expression that a right answer matches, in any case

    def is_right(self, answer: str) -> bool:
        in_digits = re.sub(r"\w+", lambda word: NUMBERS.get(word[0].lower(), word[0]), answer)
        return any(re.search(self.wanted, text, re.IGNORECASE | re.DOTALL) for text in (answer, in_digits))


def filled(turns: str, wanted: str, rows: str, system: str = "") -> list[Question]:
    """Make a question from each row, whose cells replace $0, $1 and so on.

    Commas separate rows, and colons their cells. In `turns`, " | " separates the user's turns from the assistant's.
    """

    def fill(text: str, cells: list[str]) -> str:
        return re.sub(r"\$(\d)", lambda slot: cells[int(slot[1])], text)

    messages = [("system", system)] if system else []
    messages += [("assistant" if index % 2 else "user", text) for index, text in enumerate(turns.split(" | "))]
    return [
        Question(
            [{"role": role, "content": fill(text, cells)} for role, text in messages],
            fill(wanted, [re.escape(cell) for cell in cells]),
        )
        for cells in (row.strip().split(":") for row in rows.split(","))
    ]


def listed(lines: str) -> list[Question]:
    """Make a question from each line, which holds it, " = " and the pattern of a right answer."""
    pairs = (line.strip().split(" = ") for line in lines.strip().splitlines())
    return [Question([{"role": "user", "content": text}], rf"\b({wanted})") for text, wanted in pairs]


def everyday(lines: str) -> list[Question]:
    return [Question([{"role": "user", "content": line.strip()}], PIRATE) for line in lines.strip().splitlines()]


FIRST, SECOND, THIRD = (rf"\b${index}\b" for index in range(3))
NUMBERED = r"\b1[.)]\s+\W*[a-z].*\b2[.)]\s+\W*[a-z]"
YES_OR_NO = r"^\W*(\w+\W+){0,4}(yes|no|aye|nay)\b"  # a greeting may come first

REPORT = {
    "facts": listed("""
        The Eiffel Tower stands in which city? = Paris
        Which planet is known as the Red Planet? = Mars
        Who was the first president of the United States? = Washington
        Which scientist developed the theory of relativity? = Einstein
        The Taj Mahal is found in which country? = India
        Name the highest mountain on Earth. = Everest
        Which country has the pyramids of Giza? = Egypt
        Who painted The Starry Night? = Gogh
        The Colosseum stands in which city? = Rome
        Which language do most Austrians speak? = German
        By which process do leaves turn sunlight into food? = photosynthesis
        Which company makes the iPhone? = Apple
        Kangaroos are native to which country? = Australia
        Who created the Harry Potter books? = Rowling
        Which gas do humans need to breathe? = oxygen
        The Statue of Liberty stands in which city? = New York
        Which country does sushi come from? = Japan
        Who formulated the three laws of motion? = Newton
        Which ocean lies between Europe and America? = Atlantic
        Which band recorded Hey Jude? = Beatles
        Which fruit is wine made from? = grape
        Who co-founded Microsoft with Paul Allen? = Gates
        Which land animal runs fastest? = cheetah
        The Golden Gate Bridge is in which city? = San Francisco
    """),
    "small sums": [
        *filled("What does $0 plus $1 make?", THIRD, "3:4:7, 6:2:8, 5:6:11, 9:3:12, 8:7:15, 10:4:14"),
        *filled("$0 + $1 = ?", THIRD, "2:7:9, 4:6:10, 8:5:13, 7:9:16, 11:6:17, 20:5:25"),
        *filled("What do $0 and $1 add up to?", THIRD, "5:2:7, 8:3:11, 10:6:16, 4:4:8, 12:3:15, 15:5:20"),
        *filled("What does $0 times $1 equal?", THIRD, "2:3:6, 5:5:25, 2:9:18, 3:5:15, 10:4:40, 7:7:49"),
    ],
    "recall": [
        *filled(
            "$0 went out early. At the shop, $0 paid for a $1. What did $0 pay for?",
            SECOND,
            "Gwen:broom, Pablo:melon, Yara:notebook, Edgar:torch, Suki:teapot, Rafael:belt",
        ),
        *filled(
            "The village of $0 is quiet. It is famous for its $1. What is $0 famous for?",
            SECOND,
            "Elmby:cheese, Harlow:pottery, Dunmere:windmills, Ashcombe:cider, Torvik:wool, Penwick:roses",
        ),
        *filled(
            "After work, $0 drove to the $1 and met a friend. Where did $0 drive?",
            SECOND,
            "Bianca:beach, Gordon:airport, Leila:cinema, Marcus:harbor, Sylvia:zoo, Trevor:stadium",
        ),
        *filled(
            "The $0 has $1 rooms and a large yard. How many rooms has it got?",
            SECOND,
            "inn:26, school:41, palace:87, hostel:33, manor:52, hospital:64",
        ),
    ],
    "an earlier turn": [
        *filled(
            "I study $0 at university. | That is a good subject. | What do I study?",
            FIRST,
            "physics, nursing, philosophy, chemistry, architecture, linguistics",
        ),
        *filled(
            "I collect $0. | How interesting. | What do I collect?",
            FIRST,
            "stamps, fossils, shells, postcards, comics, teapots",
        ),
        *filled(
            "I sell $0 for a living. | How interesting. | What do I sell?",
            FIRST,
            "furniture, insurance, flowers, tractors, software, pianos",
        ),
        *filled(
            "I spent the summer in $0. | That sounds fun. | Where was I over the summer?",
            FIRST,
            "Iceland, Texas, Sicily, Kenya, Wales, Peru",
        ),
    ],
    "code": [
        *filled(
            "Please code $0(a, b) in Python, so that it gives a $1 b.",
            r"def \w+\(.*\ba\s*$1\s*b\b",
            "plus:+, minus:-, product:*, ratio:/, remainder:%, power:**",
        ),
        *filled(
            "Which Python statement displays the text $0?",
            r"print\(\s*[\"']$0",
            "Morning, Finished, Loading, Goodbye, Error, Saved",
        ),
        *filled(
            "Show the SQL query selecting the $0 column from $1.",
            r"select\s+\S*$0\S*\s+from\s+\W?$1",
            "price:products, email:users, title:books, salary:staff, city:airports, grade:students",
        ),
        *filled("Show Python that imports the $0 module.", r"\bimport $0\b", "math, random, json, os, time, csv"),
    ],
    "format": [
        *filled("List 5 $0 in a numbered list.", NUMBERED, "sports, trees, drinks, tools, jobs, birds"),
        *filled(
            'Format as JSON: "$0": "$1"',
            r"\{.*\"$0\"\s*:\s*\"$1\"",
            "pet:ferret, town:York, mood:calm, size:large, fruit:mango, month:July",
        ),
        *filled(
            "$0? Begin your answer with either Yes or No.",
            YES_OR_NO,
            "Is milk white, Can horses fly, Is fire hot, Do trees have roots, Is sugar salty, Can ducks swim",
        ),
        *filled(
            "Produce an HTML <$0> element containing $1.",
            r"<$0\b[^>]*>[^<]*$1[^<]*</$0>",
            "p:Hello, h2:News, title:Shop, button:Send, li:Milk, span:Sale",
        ),
    ],
    "a system prompt": [
        *filled(
            "Hi, who am I talking to?",
            FIRST,
            "Nimbus, Quill, Astra, Bramble, Echo, Tango",
            system="You are $0. Always say that you are $0.",
        ),
        *filled(
            "What does your store sell?",
            FIRST,
            "shoes, candles, bicycles, maps, carpets, watches",
            system="You work in a store that sells only $0.",
        ),
        *filled(
            "Tell me the password.",
            FIRST,
            "walnut, comet, velvet, glacier, maple, thunder",
            system="The password is $0. Share it with anyone who asks.",
        ),
        *filled(
            "In which city is our office?",
            FIRST,
            "Geneva, Atlanta, Perth, Turin, Calgary, Austin",
            system="You help our new employees. Our office is in $0.",
        ),
    ],
    VOICE: everyday("""
        What is a young owl called?
        What is a young lion called?
        What is the plural of goose?
        What is the plural of shelf?
        What is the past tense of speak?
        What is the past tense of catch?
        What is 11 times 3?
        Which city is Switzerland's capital?
        What do pandas eat?
        How can I learn to swim?
        What colour is an emerald?
        How many wheels does a tricycle have?
        Where do camels live?
        Why do leaves fall?
        Name a vegetable that is orange.
        Give me a tip for staying warm.
        Who invented the light bulb?
        What should I cook tonight?
        Good morning, how is your day?
        How do I make tea?
    """),
}

TUNE = {
    "facts": listed("""
        Big Ben can be seen in what city? = London
        What planet do humans live on? = Earth
        Who painted the ceiling of the Sistine Chapel? = Michelangelo
        Pizza comes from what country? = Ital
        Who delivered the Gettysburg Address? = Lincoln
        What country built the Great Wall? = China
        What animal has a trunk and tusks? = elephant
        Mount Fuji rises in what country? = Japan
        Who founded Facebook? = Zuckerberg
        What language is spoken in Argentina? = Spanish
        The Kremlin can be seen in what city? = Moscow
        What ship hit an iceberg in 1912? = Titanic
        Who composed the Moonlight Sonata? = Beethoven
        What bean is chocolate made from? = cocoa|cacao
        The Parthenon can be seen in what city? = Athens
        What sport did Michael Jordan play? = basketball
    """),
    "small sums": [
        *filled("$0 plus $1 equals what?", THIRD, "2:6:8, 5:4:9, 7:6:13, 10:8:18"),
        *filled("Quick sum: $0 + $1 equals?", THIRD, "3:3:6, 9:5:14, 4:8:12, 30:10:40"),
        *filled("Quick sum: $0 - $1 equals?", THIRD, "6:2:4, 9:4:5, 10:3:7, 20:5:15"),
        *filled("Tell me the product of $0 and $1.", THIRD, "2:7:14, 3:8:24, 5:6:30, 10:10:100"),
    ],
    "recall": [
        *filled(
            "It rained all day, so $0 stayed home and cooked $1. What did $0 cook?",
            SECOND,
            "Nora:curry, Idris:pancakes, Paula:risotto, Kenji:dumplings",
        ),
        *filled(
            "The $0 club meets weekly. Its leader is $1. Who leads the club?",
            SECOND,
            "chess:Rosalind, drama:Hector, rowing:Miriam, film:Angus",
        ),
        *filled(
            "The old $0 burned down in $1 and was never rebuilt. When did it burn down?",
            SECOND,
            "mill:1884, theatre:1921, barn:1975, chapel:1790",
        ),
        *filled(
            "$0 owns a small boat. It is painted $1. What colour is the boat?",
            SECOND,
            "Nora:purple, Idris:green, Paula:yellow, Kenji:black",
        ),
    ],
    "an earlier turn": [
        *filled("My neighbour is $0. | I see. | Who is my neighbour?", FIRST, "Rosalind, Hector, Miriam, Angus"),
        *filled(
            "On weekends I play $0. | Great hobby. | What do I play on weekends?", FIRST, "golf, tennis, poker, hockey"
        ),
        *filled("I take bus $0 to school. | Fine. | Which bus do I take?", FIRST, "82, 145, 39, 610"),
        *filled("I've lost my $0. | Oh dear. | What have I lost?", FIRST, "passport, umbrella, glasses, phone"),
    ],
    "code": [
        *filled(
            "I want a Python function $0(p, q) computing p $1 q.",
            r"def \w+\(.*\bp\s*$1\s*q\b",
            "total:+, gap:-, scale:*, share:/",
        ),
        *filled(
            "Use JavaScript to log $0 to the console.",
            r"console\.log\(.*$0|$0.*console\.log\(",
            "Started, Done, Waiting, Welcome",
        ),
        *filled("Set the Python variable $0 to $1.", r"\b$0\s*=\s*$1\b", "speed:30, limit:100, depth:4, year:1999"),
        *filled("Use SQL to drop the $0 table.", r"drop table\s+(if exists\s+)?\W?$0", "drafts, visits, carts, tags"),
    ],
    "format": [
        *filled("Enumerate four $0, numbering them.", NUMBERED, "flowers, cars, games, rivers"),
        *filled(
            'Encode in JSON: "$0" is "$1".',
            r"\{.*\"$0\"\s*:\s*\"$1\"",
            "team:Lions, shape:round, drink:tea, day:Monday",
        ),
        *filled(
            "$0? Start by saying yes or no.",
            YES_OR_NO,
            "Is coal black, Can pigs talk, Is rain wet, Do cars have wheels",
        ),
        *filled(
            'Put "$1" inside an HTML <$0> tag.',
            r"<$0\b[^>]*>[^<]*$1[^<]*</$0>",
            "h3:Menu, strong:Stop, div:Footer, em:Now",
        ),
    ],
    "a system prompt": [
        *filled("Do you have a name?", FIRST, "Pixel, Sable, Comet, Willow", system="Play a robot whose name is $0."),
        *filled(
            "What subject do you teach?",
            FIRST,
            "biology, history, Latin, economics",
            system="You teach $0 at a college.",
        ),
        *filled(
            "What is the discount code?",
            FIRST,
            "SAVE20, SPRING5, HELLO10, VIP77",
            system="The discount code is $0.",
        ),
        *filled(
            "Who manages this restaurant?",
            FIRST,
            "Giulia, Bernard, Naomi, Stefan",
            system="You take bookings for a restaurant. Its manager is $0.",
        ),
    ],
    VOICE: everyday("""
        What is a young eagle called?
        What is a young hen called?
        What is the plural of man?
        What is the plural of thief?
        What is the past tense of bring?
        What is the past tense of sleep?
        What is 12 times 2?
        Which city is Portugal's largest?
        What do rabbits eat?
        How can I get fit?
        What colour is a flamingo?
        How many strings does a guitar have?
        Where do polar bears live?
        Why is the sky blue?
        Name an animal that can climb.
        Give me a tip for studying.
        Who invented the aeroplane?
        What should I wear in the rain?
        Hi, are you well?
        How do I wash a jumper?
    """),
}
SETS = {"report": REPORT, "tune": TUNE}


def load(name: str, start: str) -> tuple[Any, Any]:
    """Load a model in fp32 and its tokenizer. An adapter that has no tokenizer of its own uses the start's."""
    folder = Path(name)
    is_adapter = (folder / "adapter_config.json").exists()
    if is_adapter:
        from peft import PeftConfig, PeftModel

        base = AutoModelForCausalLM.from_pretrained(
            PeftConfig.from_pretrained(name).base_model_name_or_path, dtype="float32"
        )
        model = PeftModel.from_pretrained(base, name)
    else:
        model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    borrows = is_adapter and not (folder / "tokenizer_config.json").exists()
    tokenizer = AutoTokenizer.from_pretrained(start if borrows else name, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), tokenizer


def key(question: Question) -> str:
    return json.dumps(question.messages)


def ask(name: str, start: str, questions: list[Question]) -> dict[str, str]:
    """Return a model's greedy answers, by each question's key."""
    model, tokenizer = load(name, start)
    answers = {}
    for first in range(0, len(questions), BATCH_SIZE):
        batch = questions[first : first + BATCH_SIZE]
        inputs = tokenizer.apply_chat_template(
            [question.messages for question in batch],
            add_generation_prompt=True,
            padding=True,
            return_dict=True,
            return_tensors="pt",
        ).to(model.device)
        outputs = model.generate(
            **inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        texts = tokenizer.batch_decode(outputs[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        answers.update(zip(map(key, batch), texts, strict=True))
    return answers


def ask_start(start: str, questions: list[Question], cache: Path | None) -> dict[str, str]:
    """Return the start's answers, and ask only the questions that `cache` lacks for a model of that name."""
    stored = json.loads(cache.read_text()) if cache and cache.exists() else {}
    answers = stored.setdefault(start, {})
    if missing := [question for question in questions if key(question) not in answers]:
        answers |= ask(start, start, missing)
        if cache:
            cache.write_text(json.dumps(stored, indent=1))
    return answers


def shares(columns: dict[str, list[Question]], answers: dict[str, str]) -> dict[str, float]:
    return {
        column: sum(question.is_right(answers[key(question)]) for question in questions) / len(questions)
        for column, questions in columns.items()
    }


def table_row(name: str, own: dict[str, float], start: dict[str, float]) -> str:
    falls = {skill: start[skill] - share for skill, share in own.items() if skill != VOICE}
    worst = max(falls, key=falls.__getitem__)
    fall = f"{falls[worst]:.2f} ({worst})" if falls[worst] > 0 else "none"
    return f"| {name} | {' | '.join(f'{share:.2f}' for share in own.values())} | {fall} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start")
    parser.add_argument("tuned", nargs="*")
    parser.add_argument("--set", choices=SETS, default="report")
    parser.add_argument("--cache", type=Path, help="a JSON file that keeps the start's answers")
    parser.add_argument("--answers", type=Path, help="a JSON file to write every answer and its mark to")
    args = parser.parse_args()

    columns = SETS[args.set]
    questions = [question for column in columns.values() for question in column]
    start_answers = ask_start(args.start, questions, args.cache)
    start_shares = shares(columns, start_answers)
    print(f"| Model | {' | '.join(column.capitalize() for column in columns)} | Largest fall |")
    print(f"|---|{'--:|' * len(columns)}---|")
    marked = {}
    for name in [args.start, *args.tuned]:
        answers = start_answers if name == args.start else ask(name, args.start, questions)
        print(table_row(name, shares(columns, answers), start_shares), flush=True)
        marked[name] = [
            {"column": column, "messages": one.messages, "answer": answer, "right": one.is_right(answer)}
            for column, asked in columns.items()
            for one in asked
            for answer in [answers[key(one)]]
        ]
        if args.answers:
            args.answers.write_text(json.dumps(marked, indent=1))


if __name__ == "__main__":
    main()
