import random

import numpy as np
import pytest
import tiny
import torch
from scored import engine_for

from preftune import InputError
from preftune.core.types import Example, Filters
from preftune.sampling.antislop import patterns
from preftune.sampling.antislop.backtracking import Backtracker
from preftune.sampling.antislop.patterns import Matcher, Pattern
from preftune.sampling.antislop.profile import Answers, check_language, find_overused, frequency_baseline, text_baseline
from preftune.sampling.antislop.words import Language
from preftune.sampling.config import SampleConfig
from preftune.sampling.generation import Candidates, Generation, Guide, generate

ENGLISH, END = Language("en"), tiny.VOCABULARY.index("</s>")


@pytest.mark.parametrize(
    ("pattern", "text", "found"),
    [
        (Pattern("a testament to"), "A  Testament\nto it, a testament too", ["A  Testament\nto"]),
        (Pattern("delve"), "delved, DELVE; redelve", ["DELVE"]),
        (Pattern("Elara"), "Elara\u2019s hat", ["Elara"]),
        (Pattern("it's not"), "It\u2019s not", ["It\u2019s not"]),
        (Pattern("cafe\u0301"), "Caf\u00e9, cafe", ["Caf\u00e9"]),
        (Pattern("ilk"), "\u0130lk", ["\u0130lk"]),
        (Pattern("c++ (.*)"), "c++ (.*) and cc (x)", ["c++ (.*)"]),
        (Pattern("\u4e16\u754c"), "\u4f60\u597d\u4e16\u754c\u554a", ["\u4e16\u754c"]),
        (Pattern(r"not \w+, but", "regex"), "Not sad, but glad", ["Not sad, but"]),
    ],
)
def test_a_pattern_matches_whole_words_in_any_case(pattern, text, found):
    assert [text[match.start : match.end] for match in Matcher([pattern]).find(text)] == found


def test_a_regex_that_runs_away_is_named(monkeypatch):
    monkeypatch.setattr(patterns, "_REGEX_SECONDS", 0.01)
    with pytest.raises(InputError, match="takes over"):
        Matcher([Pattern("(a|aa)+$", "regex")]).find("a" * 80 + "b")


def test_profiling_finds_habits_and_not_subjects_or_one_answers_loop():
    common, rng = [word for word in list(ENGLISH.frequencies)[:400] if word.isalpha()], random.Random(0)

    def prose():
        return " ".join(rng.choices(common, [ENGLISH.frequencies[word] for word in common], k=80))

    answers = [
        Answers(
            "Write of a walrus.", [f"{prose()}. Walrus. {'Eyes twinkling merrily. ' * (n % 2)}{'Delve. ' * (n < 9)}"]
        )
        for n in range(40)
    ] + [Answers("Write.", ["zither " * 60])]
    for baseline in (frequency_baseline(ENGLISH), text_baseline([prose() for _ in range(200)])):
        assert [text for text, _ in find_overused(answers, baseline, ENGLISH, [], 9)] == [
            "eyes twinkling merrily",
            "delve",
        ]
        assert [text for text, _ in find_overused(answers, baseline, ENGLISH, [Pattern("twinkling")], 1)] == ["delve"]
    assert find_overused(answers, text_baseline([own.texts[0] for own in answers]), ENGLISH, [], 9) == []
    check_language([prose()], ENGLISH)
    with pytest.raises(InputError, match=r"antislop.language"):
        check_language(["Der Hund lief schnell durch den dunklen Wald nach Hause"], ENGLISH)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_backtracking_leaves_no_pattern_and_each_turn_is_where_one_began(architecture):
    model, tokenizer = tiny.model(architecture), tiny.tokenizer()
    engine, prompt = engine_for(tiny.model(architecture)), np.array([3, 4, 5], np.int32)

    def written(guide=None):
        drafts, requests = [], [(Example(prompt, ()), range(6))]
        generate(engine, requests, drafts.append, SampleConfig(max_tokens=16, temperature=1), {END}, guide)
        return sorted(drafts, key=lambda draft: draft.number)

    plain = [draft.tokens for draft in written()]
    runs = [
        tokens[at : at + 4] for tokens in plain for at in range(1, len(tokens) - 4) if max(tokens[at : at + 4]) < 56
    ]
    long, last = tokenizer.decode(runs[0]), tokenizer.decode(runs[-1][:2])
    matcher = Matcher([Pattern(long), Pattern(last.replace(" ", r"\s") + r"\b", "regex")])
    backtracker = Backtracker(matcher, ENGLISH, tokenizer, {END}, Filters())
    rejected = {}
    for before, draft in zip(plain, written(Guide(backtracker.revise)), strict=True):
        assert not matcher.find(tokenizer.decode(draft.tokens))
        turns = backtracker.take_turns(draft)
        assert (draft.tokens == before) == (not turns)
        for turn in turns:
            rejected[turn.pattern] = turn.rejected
            with torch.no_grad():
                likeliest = model(torch.tensor([[*prompt, *turn.context]])).logits[0, -1].topk(20).indices.tolist()
            assert turn.chosen
            assert set(turn.chosen) <= set(likeliest) - {turn.rejected, END}
        if turns:
            assert before[: len(turns[0].context) + 1] == [*turns[0].context, turns[0].rejected]
    assert rejected == {0: runs[0][0], 1: runs[-1][0]}


def test_backtracking_replaces_a_phrases_first_uncommon_word():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokens = tokenizer.encode("Caf\u00e9 \U0001f600 is a kaleidoscope of hues")
    others = [tokenizer.encode(word)[0] for word in (" kale", " Kale", " tapestry", ",", " mix")]
    banned = Matcher([Pattern("a kaleidoscope of"), Pattern("tapestry")])
    backtracker, draft = (
        Backtracker(banned, ENGLISH, tokenizer, {2}, Filters()),
        Generation(0, 0, 99, np.random.default_rng(0)),
    )
    revisions = []
    for token in tokens:
        draft.tokens.append(token)
        draft.candidates.append(Candidates(others, [-1.0] * len(others)))
        revisions.append(backtracker.revise(draft))
    assert revisions == [None] * (len(tokens) - 1) + [(tokens.index(others[0]), others[-1])]


def test_an_elided_word_is_as_common_as_its_parts():
    french = Language("fr")
    answers = [Answers("Raconte.", ["de la et le " * 20 + ". C\u2019est. L'histoire. Chatoyant."])] * 9
    found = dict(find_overused(answers, frequency_baseline(french), french, [], 9))
    assert list(found) == ["chatoyant"]
    assert not french.is_content("c'est")


@pytest.mark.parametrize(
    "text", ["a{999999999}", "((a{999}){999}){999}", "(?:" * 30 + "a" + ")+" * 30, "ab|" * 10**6], ids=len
)
def test_a_huge_regex_is_refused_before_it_is_compiled(text):
    with pytest.raises(ValueError, match="over 100,000 parts"):
        patterns.compiled(text)


def test_many_counts_side_by_side_are_no_huge_regex():
    assert patterns.compiled(r"\d{4}-[(+]{2}" * 20).pattern
