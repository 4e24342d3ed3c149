"""A user who does what a message about the data says gets the right reading, and not the same message."""

import re
import shlex

import pytest
from data_helpers import assistant, jsonl, make_tokenizer, pair, user

import preftune
from preftune.commands.check import check
from preftune.config import load_config
from preftune.objectives import build_objective
from preftune.setup.arguments import InMemory

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
GOOD = pair("Q", "yes", "no")
TWO = {"prompt": "Q", "first": "no", "second": "yes"}


def voted(*labels):
    return [{"prompt": f"Q{n}", "completion": "yes" if n == 0 else "no", "label": one} for n, one in enumerate(labels)]


@pytest.fixture
def run(tmp_path):
    """All that `check` complains of, and its result, with the settings as they would be typed."""

    def checked(rows, typed="", template=None):
        config = load_config(None, {"data": jsonl(tmp_path / "rows.jsonl", rows)}, shlex.split(typed))
        try:
            result = check(config, InMemory(tokenizer=make_tokenizer(template)), None)
        except preftune.InputError as error:
            return str(error), {"ok": False}
        return "\n".join(result["errors"] + result["warnings"]), result

    return checked


def winner(result):
    (best,) = [one for one in result["sample"]["answers"] if one["rank"] == 0 or one["label"]]
    return "".join(piece["text"] for piece in best["pieces"] if piece["scored"]).removesuffix("</s>").strip()


# The rows, and a pattern for the part of the message that is to be typed as it stands.
PASTED = {
    "numbered answers": ([{"prompt": "Q", "response 1": "no", "response 2": "yes", "label": 2}], r"set (.*)"),
    "lettered answers": ([{"prompt": "Q", "Answer A": "no", "Answer B": "yes", "Best": "B"}], r"set (.*)"),
    "a table of votes": (
        [{"User Query": f"Q{n}", "Bot Reply": one, "Thumb": "👍👎"[n]} for n, one in enumerate(("yes", "never"))],
        r"set (.*)",
    ),
    "0 and -1": (voted(1, -1, 0), r"as in (.*)\."),
    "verdicts": ([TWO | {"verdict": "B"}], r"as in (.*)\."),
    "a likely prompt": ([{"promt": "Q", "chosen": "yes", "rejected": "no"}], r"prompt \(set (.*?)\)"),
    "an implicit prompt": ([{"promt": "x", "chosen": "Is it? yes", "rejected": "Is it? no"}], r"` \(set (.*?)\)"),
    "a malformed row": ([GOOD, GOOD | {"chosen": None}], r"set (\S+)"),
    "no template": (
        [pair([user("Q")], [assistant("yes")], [assistant("no")])],
        r"Set (\S+) to a Jinja file, or to (none)",
    ),
    "late labels": ([*[{"prompt": "Q", "completion": "no"}] * 200, *voted(1)], r"set (data.format=\w+)"),
}


@pytest.mark.parametrize("name", PASTED)
def test_the_settings_that_a_message_spells_out(run, name):
    rows, pattern = PASTED[name]
    message, result = run(rows)
    assert not result["ok"]
    later, result = run(rows, "=".join(re.search(pattern, message).groups()))
    assert result["ok"], later
    assert winner(result) == "yes"


# The rows, the settings that lead to the message, what it says, and what a user would make of that.
FILLED_IN = [
    ([{"prompt": "Q", "chosen": "yes", "worse": "no"}], "", "data.columns.rejected", "data.columns.rejected=worse"),
    ([{"x": "Q", "chosen": "yes", "rejected": "no"}], "", "data.columns.prompt", "data.columns.prompt=x"),
    ([GOOD | {"Chosen": "maybe"}], "", "one of them in data.columns.chosen", "data.columns.chosen=chosen"),
    (
        [{"prompt": "Q", "chosen": "yes", "worse": "no"}],
        "data.format=pairs",
        "data.columns.rejected",
        "data.columns.rejected=worse",
    ),
    (
        [{"a": "Q", "b": "yes", "c": "no"}],
        "",
        "data.columns: prompt, chosen and rejected",
        "'data.columns={prompt: a, chosen: b, rejected: c}'",
    ),
    (
        [{"prompt": "Q", "reply_1": "no", "reply_2": "yes", "side": "right"}],
        "",
        "Set data.columns.first=reply_1 data.columns.second=reply_2, name",
        "data.columns.first=reply_1 data.columns.second=reply_2 data.columns.verdict=side "
        "data.verdicts.first=left data.verdicts.second=right",
    ),
    (
        [TWO | {"verdict": "B"}, TWO | {"verdict": "both"}],
        "data.verdicts.first=A data.verdicts.second=B",
        "List it in data.verdicts",
        "data.verdicts.tie=both",
    ),
    (voted("up", "meh"), "", "list it in data.labels.good, data.labels.bad", "data.labels.bad=meh"),
    (voted("up", "meh", "down"), "data.invalid=drop", "List them in data.labels", "data.labels.skip=meh"),
    (voted("up", "meh"), "data.invalid=drop", "Say what each label means", "data.labels.bad=meh"),
    ([voted(1)[0] | {"kto_tag": False}], "", "data.columns.label", "data.columns.label=label"),
    ([GOOD | {"split": "a"}, pair(split="b")], "", "set data.split", "data.split=a"),
    *(
        ([GOOD, pair("Why", "a " * 99, "b " * 99)], "data.max_tokens=30", said, fix)
        for said, fix in {
            "data.overlong=drop": "data.overlong=drop",
            "data.overlong=truncate": "data.overlong=truncate",
            "raise data.max_tokens": "data.max_tokens=999",
        }.items()
    ),
]


@pytest.mark.parametrize(("rows", "before", "said", "fix"), FILLED_IN)
def test_the_settings_that_a_message_names(run, rows, before, said, fix):
    assert said in run(rows, before)[0]
    later, result = run(rows, f"{before} {fix}")
    assert result["ok"], later
    assert said not in later
    assert winner(result) == "yes"


def test_a_column_of_votes_that_is_not_read(run):
    rows = [{"prompt": "Q", "response": text, "Rating": vote} for text, vote in (("yes", "👍"), ("never", "👎"))]
    later, result = run(rows, re.search(r"To use the votes, set (.*)", run(rows)[0])[1])
    assert (later, winner(result)) == ("", "yes")
    assert run(rows, "data.format=single")[1]["counts"]["kept"] == 2


@pytest.mark.parametrize("choice", ["chat", "none"])
def test_prompts_of_which_only_some_are_templated(run, choice):
    rows = [GOOD, *(pair(f"<|im_start|>user\n{said}<|im_end|>\n<|im_start|>assistant\n", "a", "b") for said in "xy")]
    assert "set data.template to chat or none" in run(rows, template=CHATML)[0]
    later, result = run(rows, f"data.template={choice}", CHATML)
    assert (later, len(result["readings"])) == ("", 1)


@pytest.mark.parametrize(("good", "bad"), [(10, 30), (30, 10), (7, 1000)])
def test_either_end_of_the_advised_weights_satisfies_kto(run, good, bad):
    rows = voted(*[True] * good, *[False] * bad)
    key, *ends = re.search(r"set objective.(\w+) between (\S+) and (\S+)", run(rows)[0]).groups()
    for end in ends:
        weights = {"desirable_weight": 1, "undesirable_weight": 1, key: float(end)}
        build_objective({"name": "kto"} | weights)
        assert 1 <= good * weights["desirable_weight"] / (bad * weights["undesirable_weight"]) <= 4 / 3
